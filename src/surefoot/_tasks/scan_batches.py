"""A LiDAR detector's training batches, and which frames an epoch has."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot._engine.loader import Batch, Draw, TrainingData, padded
from surefoot._engine.user_code import Source
from surefoot._tasks.scan_inputs import ScanInputs
from surefoot.data._lidar.dataset import Frame
from surefoot.data._lidar.geometry import with_width
from surefoot.data.transforms._points import Augmentation, ObjectDatabase, training_scene

_POINT_ROWS, _BOX_ROWS = 1024, 16  # Padded lengths are multiples of these.
_MOST_BOX_ROWS_UNNEEDED = 256


class LidarData(TrainingData):
    """Nearly every batch has the same shape: room for a large frame, and for all that may be sampled in."""

    def __init__(
        self,
        source: Source,
        inputs: ScanInputs,
        how: Augmentation,
        database: ObjectDatabase | None,
        box_width: int,
        is_balanced: bool,
    ) -> None:
        self._inputs, self._box_width, classes = inputs, box_width, len(source.dataset.classes)
        self._frames = class_balanced(source.samples, classes) if is_balanced else np.arange(len(source))
        self._source, self._how, self._database, report = source, how, database, source.dataset.report
        points, boxes = float(min(report.most_points, 2 * report.median_points)), report.most_objects
        if database:
            for label, choices in database.choices.items():
                count = min(how.paste[label], len(choices))
                points, boxes = points + count * np.diff(database.starts)[choices].mean(), boxes + count
        self._point_rows = max(math.ceil(points / _POINT_ROWS), 1) * _POINT_ROWS
        self._box_rows = max(math.ceil(min(boxes, _MOST_BOX_ROWS_UNNEEDED) / _BOX_ROWS), 1) * _BOX_ROWS

    def __len__(self) -> int:
        return len(self._frames)

    def name(self, index: int) -> str:
        return self._source.name(self._frames[index])

    def batch(self, draws: Sequence[Draw]) -> Batch:
        """Points `(N, P, C)`, padded with NaN; boxes `(N, G, 7 or 9)`; labels `(N, G)`, padded with -1."""
        points, boxes, labels = zip(*(self._transform(*draw) for draw in draws), strict=True)
        return {
            "points": padded([*map(self._inputs.scaled, points)], self._point_rows, math.nan),
            "boxes": padded([with_width(own, self._box_width) for own in boxes], self._box_rows, 0),
            "labels": padded(labels, self._box_rows, -1),
        }

    def _transform(self, index: int, rng: np.random.Generator) -> Any:
        frame = self._source.samples[self._frames[index]].about(self._inputs.origin)
        if self._source.transform:
            frame = self._source.transformed(frame, rng, frame.name)
        return training_scene(frame, rng, self._how, self._database)


def class_balanced(frames: Sequence[Frame], classes: int) -> np.ndarray:
    """An epoch's frames. Each class chooses as many, among those that have it (Zhu et al., 2019).

    They depend on the labels alone, so a resumed run has the same. Each class takes all its frames as often
    as they fit, and then those that have been taken least, so that few frames are never seen.
    """
    has = np.zeros((classes + 1, len(frames)), bool)  # The last row takes the label -1.
    for place, frame in enumerate(frames):
        has[frame.labels[frame.box_points > 0], place] = True
    shuffled = np.random.default_rng(0).permutation(len(frames))  # Or ties would go to the first drives.
    holders = sorted((shuffled[row[shuffled]] for row in has[:-1] if row.any()), key=len)
    if not holders:
        return np.arange(len(frames))
    repeats, each = np.zeros(len(frames), np.int64), sum(map(len, holders)) // len(holders)
    for own in holders:
        repeats[own] += each // len(own)
        repeats[own[np.argsort(repeats[own], kind="stable")[: each % len(own)]]] += 1
    return np.arange(len(frames)).repeat(repeats)
