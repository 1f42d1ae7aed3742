"""Choosing the images of a scene among those of its drive."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from surefoot.data.points.scenes import Photo, Scene

_METRES_FROM_A_WINDOW = 10.0


@dataclass(frozen=True)
class PhotoChoice:
    """
    Attributes:
        cameras: Their numbers in the dataset. None is its usual one.
        frame_step: The least gap between the frames that are used.
        frame_reach: How many frames from a scan its images may be.
    """

    cameras: tuple[int, ...] | None = None
    frame_step: int = 5
    frame_reach: int = 10

    def of(self, scene: Scene, bounds: Sequence[float]) -> list[Photo]:
        """`bounds` are the cloud's least x, y and z and then its greatest, or empty."""
        photos = scene.photos
        if not (photos and bounds):
            return []
        if photos[0].frame is None:
            return list(photos)
        if scene.frame is None:
            places = np.array([photo.pose[:3, 3] for photo in photos])
            outside = np.maximum(np.subtract(bounds[:3], places), places - bounds[3:]).max(1)
            near = [photos[index] for index in np.flatnonzero(outside <= _METRES_FROM_A_WINDOW).tolist()]
            frames = self._spaced(map(_frame, near))
        else:
            start = bisect_left(photos, scene.frame - self.frame_reach, key=_frame)
            near = list(photos[start : bisect_right(photos, scene.frame + self.frame_reach, key=_frame)])
            frames = self._spaced(frame for frame in map(_frame, near) if frame >= scene.frame)
            frames |= self._spaced(frame for frame in map(_frame, near[::-1]) if frame <= scene.frame)
        return [photo for photo in near if photo.frame in frames]

    def _spaced(self, frames: Iterable[int]) -> set[int]:
        """Not every nth, since frames may be missing."""
        kept, last = set(), math.inf
        for frame in frames:
            if abs(frame - last) >= self.frame_step:
                kept.add(last := frame)
        return kept


def _frame(photo: Photo) -> int:
    return photo.frame or 0
