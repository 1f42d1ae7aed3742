"""What `predict` writes for a point segmenter: labels, coloured clouds and pictures."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from surefoot._files import atomic_path, spare_inputs
from surefoot._tasks.drawing import write_picture
from surefoot._tasks.drawing_clouds import NO_LABEL, Painter, palette, with_legend
from surefoot._tasks.results import EARLIER, ResultWriter, names_in
from surefoot.data._inputs import Input, find_inputs, result_file
from surefoot.data._io.ply_pcd import write_ply

_PICTURE_WIDTH = 1400
_PICTURES, _COLOURED = "pictures", "coloured"


class LabelWriter(ResultWriter, task_name="points"):
    """Labels with the values, and where it can be in the layout, of the dataset that was trained on."""

    def __init__(self, task: Any, inputs: Sequence[Path], out: Path) -> None:
        skip = [out / name for name in (_PICTURES, _COLOURED, "predictions", "probabilities", EARLIER)]
        super().__init__(task, out)
        self.sources = find_inputs(inputs, task.choice, skip=skip, warn=task.terminal.warn)
        task.announce_inputs(self.sources)
        self._values = np.array([*(own[0] for own in task.table.values), task.table.ignored[0]], np.int32)
        replaced = [self._label_file(one)[0] for one in self.sources]
        for name in (one.scene.name for one in self.sources):
            replaced += out / _COLOURED / f"{name}.ply", out / "probabilities" / f"{name}.npy"
        spare_inputs(map(self.file_of, self.sources), replaced)

    @classmethod
    def results_in(cls, out: Path, is_recorded: bool) -> Iterable[Path]:
        for name in names_in(out / "predictions", ".npy"):
            yield from (out / f"predictions/{name}.npy", out / f"probabilities/{name}.npy")
        for path in out.glob("sequences/*/predictions/*.label"):
            yield from (path, out / f"probabilities/{path.parents[1].name}/{path.stem}.npy")
        for name in names_in(out / _COLOURED, ".ply"):
            if (picture := out / _PICTURES / f"{name}.jpg").exists() or is_recorded:
                yield from (out / _COLOURED / f"{name}.ply", picture)

    def _label_file(self, given: Input) -> tuple[Path, type[np.integer]]:
        trained_on = self.task.description["data_format"]
        path, kind = result_file(trained_on if given.format == trained_on else None, self.out, given.scene)
        return path, kind if self._values.max() <= np.iinfo(kind).max else np.int32

    def write(self, sample: Input, loaded: Any, prediction: Any) -> tuple[str, int, bool]:
        name, table, labels = loaded.scene.name, self.task.table, prediction.point_labels
        (path, kind), values = self._label_file(sample), self._values[labels]
        with (
            atomic_path(self.path(str(path.relative_to(self.out))), durable=False) as scratch,
            scratch.open("wb") as file,
        ):
            if path.suffix == ".npy":
                np.save(file, values.astype(kind))
            else:
                file.write(values.astype(kind).data)
        if (soft := prediction.point_probabilities) is not None:
            self.save_probabilities(name, soft)
        if self.task.settings.pictures:
            assert loaded.points is not None
            colours = np.array([*palette(table), NO_LABEL], np.uint8)[labels]
            columns = zip(
                (*"xyz", "red", "green", "blue", "label"), [*loaded.points.T, *colours.T, values], strict=True
            )
            write_ply(self.path(_COLOURED, f"{name}.ply"), dict(columns))
            picture = Painter(prediction.prepared, palette(table), _PICTURE_WIDTH).draw(
                prediction.voxel_labels
            )
            picture = with_legend(picture, prediction.voxel_labels, table)
            write_picture(self.path(_PICTURES, f"{name}.jpg"), picture)
        return name, len(labels), bool(len(prediction.prepared.views.images))

    def summary(self, written: Sequence[tuple[str, int, bool]]) -> str:
        self.task.warn_of_unseen([name for name, _, is_seen in written if not is_seen], len(written))
        return f"{sum(points for _, points, _ in written):,} points"
