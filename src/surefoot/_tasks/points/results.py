"""The files that `predict` writes for a cloud."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from surefoot._files import atomic_path
from surefoot._stored import writing
from surefoot._tasks.pictures import write_picture
from surefoot._tasks.points.drawing import NO_LABEL, Painter, palette, with_legend
from surefoot._tasks.points.inference import point_labels
from surefoot.data._io.ply_pcd import write_ply
from surefoot.data._points.clouds import LabelTable
from surefoot.data._points.dataset import result_file
from surefoot.data._points.inputs import Input
from surefoot.data._points.store import Prepared
from surefoot.errors import InputError

PICTURES, _COLOURED = "pictures", "coloured"
FOLDERS = (PICTURES, _COLOURED, "predictions")
_WIDTH = 1400


class ResultFolder:
    """Labels have the values of the dataset that was trained on, whose `format` this is."""

    def __init__(self, out: Path, table: LabelTable, format: str, *, pictures: bool) -> None:
        self._out, self._table, self._format, self._pictures = out, table, format, pictures
        self._values = np.array([*(own[0] for own in table.values), table.ignored[0]], np.int32)
        self._colours = np.array([*palette(table), NO_LABEL], np.uint8)

    def refuse_to_replace(self, inputs: Sequence[Input]) -> None:
        given = {one.scene.source.resolve() for one in inputs}
        for one in inputs:
            for path in (self._label_file(one)[0], self._path(_COLOURED, one, ".ply")):
                if path.resolve() in given:
                    raise InputError(
                        "is an input, and would be replaced", source=path, hint="Use another --out."
                    )

    def write(self, given: Input, points: np.ndarray, prepared: Prepared, voxel_labels: np.ndarray) -> None:
        labels, (path, kind) = point_labels(prepared, voxel_labels), self._label_file(given)
        values = self._values[labels]
        with writing(self._out, "detections"):
            with atomic_path(_with_folder(path), durable=False) as scratch, scratch.open("wb") as file:
                if path.suffix == ".npy":
                    np.save(file, values.astype(kind))
                else:
                    file.write(values.astype(kind).data)
            if self._pictures:
                columns = [*points.T, *self._colours[labels].T, values]
                names = ("x", "y", "z", "red", "green", "blue", "label")
                write_ply(
                    _with_folder(self._path(_COLOURED, given, ".ply")), dict(zip(names, columns, strict=True))
                )
                picture = Painter(prepared, palette(self._table), _WIDTH).draw(voxel_labels)
                path = _with_folder(self._path(PICTURES, given, ".jpg"))
                write_picture(path, with_legend(picture, voxel_labels, self._table))

    def _label_file(self, given: Input) -> tuple[Path, type[np.integer]]:
        return result_file(self._format if given.format == self._format else None, self._out, given.scene)

    def _path(self, folder: str, given: Input, suffix: str) -> Path:
        return self._out / folder / (given.scene.name + suffix)


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
