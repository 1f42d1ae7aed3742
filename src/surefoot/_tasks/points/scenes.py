"""Training batches: whole scenes, or upright cylinders that are centred equally often on each class."""

from collections.abc import Sequence

import numpy as np

from surefoot._engine.task import Batch, Draw
from surefoot._tasks.points.samples import Augmentation, Sample, collate, make_sample
from surefoot.data._points.crops import Cropping
from surefoot.data._points.store import Entry

_CYLINDERS_A_SCENE = 50  # 11,950 an epoch on KITTI-360.
_VOXELS_A_CYLINDER = 100_000  # A scene far larger than its windows gets more.


class TrainingScenes:
    """With no `radius`, a sample is a whole scene."""

    def __init__(
        self, entries: Sequence[Entry], radius: float | None, cropping: Cropping | None, how: Augmentation
    ) -> None:
        self._entries, self._radius, self._cropping, self._how = entries, radius, cropping, how
        self._scenes, self._classes = np.arange(len(entries)), np.empty(0, int)
        if radius:
            opened = (entry.open().voxels for entry in entries)
            sizes, centres = zip(*((len(one), np.diff(one.centre_starts)) for one in opened), strict=True)
            count = max(_CYLINDERS_A_SCENE * len(entries), sum(sizes) // _VOXELS_A_CYLINDER)
            self._scenes, self._classes = _balanced(np.array(centres), count)

    def __len__(self) -> int:
        return len(self._scenes)

    def name(self, index: int) -> str:
        return self._entries[self._scenes[index]].scene.name

    def batch(self, draws: Sequence[Draw]) -> Batch:
        return collate([self._sample(index, rng) for index, rng in draws])

    def _sample(self, index: int, rng: np.random.Generator) -> Sample:
        prepared = self._entries[self._scenes[index]].open()
        voxels = prepared.voxels
        if self._radius:
            label = self._classes[index]
            centre = voxels.centres[rng.integers(*voxels.centre_starts[label : label + 2])]
            rows = voxels.cylinder(voxels.points[centre, :2], self._radius)
        else:
            rows = np.arange(len(voxels))
        return make_sample(prepared, rows, self._cropping, self._how, rng)


def _balanced(centres: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The scene and the class of about `count` samples, from each scene's number of centres of each class.

    Classes get equal shares, which scenes divide as they do its centres. Dealing them out, where drawing
    would do, lets an error name a sample's scene.
    """
    present = np.flatnonzero(centres.sum(0))
    each = -(-count // len(present))
    marks = (np.arange(each) + 0.5) / each
    scenes = [np.searchsorted(own.cumsum(), marks * own.sum()) for own in centres.T[present]]
    return np.concatenate(scenes), np.repeat(present, each)
