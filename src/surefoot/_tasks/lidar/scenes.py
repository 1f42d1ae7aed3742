"""Training batches: augmented scenes, with their points and boxes padded to one of a few lengths."""

import math
from collections.abc import Sequence

import numpy as np

from surefoot._engine.task import Batch, Draw
from surefoot._tasks.padding import padded
from surefoot.data._lidar.augment import Augmentation, ObjectDatabase, training_scene
from surefoot.data._lidar.checking import LidarReport
from surefoot.data._lidar.dataset import Frame

_POINT_ROWS, _BOX_ROWS = 1024, 16  # Lengths are multiples of these.
_MOST_BOX_ROWS_UNNEEDED = 256


class TrainingScenes:
    """Nearly every batch has the same shape: room for a large frame, and for all that may be pasted in."""

    def __init__(
        self, frames: Sequence[Frame], how: Augmentation, database: ObjectDatabase | None, report: LidarReport
    ) -> None:
        self._frames, self._how, self._database = frames, how, database
        points, boxes = float(min(report.most_points, 2 * report.median_points)), report.most_objects
        if database:
            for label, choices in database.choices.items():
                count = min(how.paste[label], len(choices))
                points, boxes = points + count * np.diff(database.starts)[choices].mean(), boxes + count
        self._point_rows = _round_up(points, _POINT_ROWS)
        self._box_rows = _round_up(min(boxes, _MOST_BOX_ROWS_UNNEEDED), _BOX_ROWS)

    def __len__(self) -> int:
        return len(self._frames)

    def name(self, index: int) -> str:
        return self._frames[index].name

    def batch(self, draws: Sequence[Draw]) -> Batch:
        """Points are `(N, P, 4)`, padded with NaN; boxes `(N, G, 7)`; labels `(N, G)`, padded with -1."""
        scenes = [training_scene(self._frames[index], rng, self._how, self._database) for index, rng in draws]
        points, boxes, labels = zip(*scenes, strict=True)
        return {
            "points": padded(points, self._point_rows, math.nan),
            "boxes": padded(boxes, self._box_rows, 0),
            "labels": padded(labels, self._box_rows, -1),
        }


def _round_up(count: float, multiple: int) -> int:
    return max(math.ceil(count / multiple), 1) * multiple
