"""The points of every training object, for pasting into other frames."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from surefoot.data._io.cache import ArrayCache, Progress
from surefoot.data.lidar.boxes import points_of_boxes
from surefoot.data.lidar.dataset import Frame, all_boxes
from surefoot.errors import InputError

# Raise it whenever the same files would give other points, or the points are stored otherwise.
_VERSION = 1


@dataclass(frozen=True, eq=False)
class ObjectDatabase:
    """
    Attributes:
        points: `(M, 4)` float32, object after object, each where it was scanned.
        starts: The first row of each object, then `M`.
        boxes: `(N, 7)` float32.
        choices: For each label, the objects that have enough points.
    """

    points: np.ndarray
    starts: np.ndarray
    boxes: np.ndarray
    choices: dict[int, np.ndarray]

    @classmethod
    def build(
        cls,
        frames: Sequence[Frame],
        folder: Path | None,
        min_points: int = 5,
        progress: Progress | None = None,
    ) -> Self:
        """Cut the objects out, or map them from `folder`. One copy there serves any choice of classes."""
        boxes, labels, counts = all_boxes(frames)
        if folder is None:
            points = _cut_out(frames, progress)
        else:
            cache = ArrayCache(folder, (np.dtype(np.float32),), f"objects v{_VERSION} {_digest(frames)}")
            clouds = [frame.cloud for frame in frames]
            (points,) = cache.load(clouds, lambda: (_cut_out(frames, progress),), alone=True)
        usable = (labels >= 0) & (counts >= max(1, min_points))
        choices = {int(one): np.flatnonzero(usable & (labels == one)) for one in np.unique(labels[usable])}
        return cls(points, np.concatenate([[0], np.cumsum(counts)]), boxes, choices)

    def points_of(self, index: int) -> np.ndarray:
        return self.points[self.starts[index] : self.starts[index + 1]]


def _digest(frames: Sequence[Frame]) -> str:
    """Of all that decides the points, besides the scans."""
    digest = hashlib.sha256()
    for frame in frames:
        view = (frame.camera.projection, frame.camera.from_lidar, frame.camera.size) if frame.camera else ()
        for part in (len(frame.boxes), frame.boxes, frame.box_points, *view):
            digest.update(np.asarray(part).tobytes())
    return digest.hexdigest()


def _cut_out(frames: Sequence[Frame], progress: Progress | None) -> np.ndarray:
    parts = [np.empty((0, 4), np.float32)]
    for done, frame in enumerate(frames, start=1):
        if frame.box_points.any():
            points = frame.points()
            rows = points_of_boxes(points, frame.boxes)
            if list(map(len, rows)) != frame.box_points.tolist():
                raise InputError("has changed since it was checked", source=frame.cloud, hint="Start again.")
            parts.append(points[np.concatenate(rows)])
        if progress:
            progress(done, len(frames))
    return np.concatenate(parts)
