"""What `predict` writes for a point segmenter: labels, classified or coloured clouds, and pictures."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from surefoot._files import atomic_path, spare_inputs
from surefoot._tasks import point_blocks
from surefoot._tasks.drawing import write_picture
from surefoot._tasks.drawing_clouds import NO_LABEL, Painter, palette, with_legend
from surefoot._tasks.results import EARLIER, ResultWriter, names_in, warn_of_passed_over
from surefoot.data._inputs import Input, find_inputs, result_file
from surefoot.data._io.clouds import has_more_points
from surefoot.data._io.columns import AXES, COLOURS, LABEL
from surefoot.data._io.las import LAS_SUFFIXES
from surefoot.data._io.las_copy import (
    EXTRA_DIMENSION,
    highest_code,
    write_classified,
    write_with_extra_dimension,
)
from surefoot.data._io.ply_pcd import write_ply_chunks
from surefoot.data._points.dataset import Scene, is_las
from surefoot.data._points.voxels import Prepared

_PICTURE_WIDTH = 1400
_PICTURES, _COLOURED, _CLASSIFIED = "pictures", "coloured", "classified"

Written = tuple[str, int, bool]  # A cloud's name, its points, and whether an image sees it.


class LabelWriter(ResultWriter, task_name="points"):
    """Labels with the values, and where it can be in the layout, of the dataset that was trained on."""

    def __init__(self, task: Any, inputs: Sequence[Path], out: Path) -> None:
        folders = _PICTURES, _COLOURED, _CLASSIFIED, "predictions", "probabilities", EARLIER
        super().__init__(task, out)
        self.sources = find_inputs(
            inputs, task.choice, skip=[out / one for one in folders], warn=task.terminal.warn
        )
        warn_of_passed_over(task, self.sources, inputs)
        task.announce_inputs(self.sources)
        self._values = np.array([*(own[0] for own in task.table.values), task.table.ignored[0]], np.int32)
        replaced = [self._label_file(one)[0] for one in self.sources]
        for scene in (one.scene for one in self.sources):
            replaced += out / _cloud_file(scene), out / "probabilities" / f"{scene.name}.npy"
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
        for suffix in LAS_SUFFIXES:
            for name in names_in(out / _CLASSIFIED, suffix):
                if (out / f"predictions/{name}.npy").exists():  # Surveyors have such folders of their own.
                    yield from (out / _CLASSIFIED / f"{name}{suffix}", out / _PICTURES / f"{name}.jpg")

    def _label_file(self, given: Input) -> tuple[Path, type[np.integer]]:
        trained_on = self.task.description["data_format"]
        path, kind = result_file(trained_on if given.format == trained_on else None, self.out, given.scene)
        return path, kind if self._values.max() <= np.iinfo(kind).max else np.int32

    def write(self, sample: Input, loaded: Any, prediction: Any) -> Written:
        name, labels = loaded.scene.name, prediction.point_labels
        self._write_points(sample, len(labels), lambda: [labels], [loaded.points])
        if (soft := prediction.point_probabilities) is not None:
            self.save_probabilities(name, soft)
        if self.task.settings.pictures:
            self._draw(prediction.prepared, prediction.voxel_labels)
        return name, len(labels), prediction.is_seen

    def is_streamed(self, sample: Input) -> bool:
        """Not one with images, where any point may hide another, nor one that the run asks for whole."""
        scene, task = sample.scene, self.task
        is_one_file = type(scene) is Scene and not (scene.read or scene.photos or sample.error)
        may_be_cut = task.settings.radius or "cloud_radius" in task.description or is_las(scene)
        columns = task.settings.columns or scene.columns
        return bool(
            is_one_file and may_be_cut and has_more_points(scene.source, columns, point_blocks.BLOCK_POINTS)
        )

    def stream(self, sample: Input, progress: Callable[[int, int], None]) -> Written:
        task = self.task
        scene = replace(sample.scene, columns=task.settings.columns or sample.scene.columns)
        with closing(point_blocks.LargeCloud(task, scene, self.out, progress)) as cloud:
            cloud.voxelize()
            if not (radius := task.settings.radius):
                radius = cloud.radius_within(task.description.get("cloud_radius", math.inf))
                task.terminal.say(
                    f"{scene.source.name} is too large to be labelled whole, as the training clouds were: "
                    f"its {len(cloud):,} points go in cylinders, with radius={radius:g}."
                )
            cloud.label(radius)
            places = (chunk.xyz.astype(chunk.precision) for chunk in cloud.chunks())
            self._write_points(sample, len(cloud), lambda: (labels for labels, _ in cloud.results()), places)
            if task.writes_probabilities:
                path, shape = self.path("probabilities", f"{scene.name}.npy"), (len(cloud), len(task.classes))
                _save(path, shape, np.float16, (means for _, means in cloud.results()))
            if task.settings.pictures:
                self._draw(*cloud.overview(_PICTURE_WIDTH // 4))
            return scene.name, len(cloud), False

    def _write_points(
        self,
        sample: Input,
        count: int,
        labels: Callable[[], Iterable[np.ndarray]],
        places: Iterable[np.ndarray],
    ) -> None:
        """`labels` gives them a chunk at a time, in step with the `(P, 3)` chunks of `places`."""
        (path, kind), scene, values = self._label_file(sample), sample.scene, self._values
        _save(self.path(str(path.relative_to(self.out))), (count,), kind, (values[own] for own in labels()))
        if _is_copied(scene):
            self._classify(scene, (values[own] for own in labels()))
        elif self.task.settings.pictures:
            colours = np.array([*palette(self.task.table), NO_LABEL], np.uint8)
            chunks = (
                dict(zip((*AXES, *COLOURS, LABEL), [*xyz.T, *colours[own].T, values[own]], strict=True))
                for xyz, own in zip(places, labels(), strict=True)
            )
            write_ply_chunks(self.path(_cloud_file(scene)), count, chunks)

    def _classify(self, scene: Scene, codes: Iterable[np.ndarray]) -> None:
        highest, write = highest_code(scene.source), write_classified
        classes = zip(self.task.classes, self._values.tolist(), strict=False)
        if unfit := [f"{name} is {code}" for name, code in classes if not 0 <= code <= highest]:
            write = write_with_extra_dimension
            self.task.warn_once(
                f"codes to {highest}",
                f"the classification of {scene.source.name} holds codes from 0 to {highest}, but {unfit[0]}: "
                f"in the copies of such files it is unchanged, and the classes are in {EXTRA_DIMENSION!r}.",
            )
        write(scene.source, self.path(_cloud_file(scene)), codes)

    def _draw(self, prepared: Prepared, labels: np.ndarray) -> None:
        picture = Painter(prepared, palette(self.task.table), _PICTURE_WIDTH).draw(labels)
        write_picture(
            self.path(_PICTURES, f"{prepared.scene.name}.jpg"), with_legend(picture, labels, self.task.table)
        )

    def summary(self, written: Sequence[Written]) -> str:
        self.task.warn_of_unseen([name for name, _, is_seen in written if not is_seen], len(written))
        return f"{sum(points for _, points, _ in written):,} points"


def _is_copied(scene: Scene) -> bool:
    """A user's function may give other points than the file has."""
    return is_las(scene) and not scene.read


def _cloud_file(scene: Scene) -> str:
    if _is_copied(scene):
        return f"{_CLASSIFIED}/{scene.name}{scene.source.suffix.lower()}"
    return f"{_COLOURED}/{scene.name}.ply"


def _save(path: Path, shape: tuple[int, ...], kind: type, chunks: Iterable[np.ndarray]) -> None:
    """Only a .npy file has a header."""
    with atomic_path(path, durable=False) as scratch, scratch.open("wb") as file:
        if path.suffix == ".npy":
            header = {"descr": np.dtype(kind).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        file.writelines(chunk.astype(kind).tobytes() for chunk in chunks)
