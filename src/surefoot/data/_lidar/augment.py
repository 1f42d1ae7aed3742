"""Making a training scene of a frame: ground-truth sampling, then a flip, a rotation and a scaling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from surefoot.data._clouds import digest_of
from surefoot.data._io.cache import ArrayCache, Progress
from surefoot.data._lidar.boxes import points_of_boxes, within, wrap
from surefoot.data._lidar.dataset import OTHER, Frame, all_boxes
from surefoot.errors import InputError
from surefoot.ops import box_iou_rotated, first_box_of_points

_FROM_ABOVE = [0, 1, 3, 4, 6]
# Raise it whenever the same files would give other points, or the points are stored otherwise.
_VERSION = 1


class Scene(NamedTuple):
    """`(P, 4)` float32, `(G, 7)` float32 and `(G,)` int64. There may be no points, and no boxes."""

    points: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Augmentation:
    """
    Attributes:
        point_range: The least x, y and z, then the greatest. What ends up outside is dropped.
        paste: For each class, how many objects to fill a frame up to. Those that collide are not replaced.
        flip: Whether to mirror half of the scenes from left to right.
        max_rotation: The greatest rotation about the vertical, in radians.
        scale: The least and the greatest factor.
        pivot: The place that stays where it is: the sensor, if that is the origin.
    """

    point_range: tuple[float, ...]
    paste: tuple[int, ...] = ()
    flip: bool = True
    max_rotation: float = math.pi / 4
    scale: tuple[float, float] = (0.95, 1.05)
    pivot: tuple[float, ...] = (0, 0, 0)


@dataclass(frozen=True, eq=False)
class ObjectDatabase:
    """The points of every training object, for pasting into other frames.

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
            cache = ArrayCache(
                folder, (np.dtype(np.float32),), f"objects v{_VERSION} {_digest(frames)}", alone=True
            )
            clouds = [frame.source for frame in frames]
            (points,) = cache.load(clouds, lambda: (_cut_out(frames, progress),))
        usable = (labels >= 0) & (counts >= max(1, min_points))
        choices = {int(one): np.flatnonzero(usable & (labels == one)) for one in np.unique(labels[usable])}
        return cls(points, np.concatenate([[0], np.cumsum(counts)]), boxes, choices)

    def points_of(self, index: int) -> np.ndarray:
        return self.points[self.starts[index] : self.starts[index + 1]]


def training_scene(
    frame: Frame, rng: np.random.Generator, how: Augmentation, database: ObjectDatabase | None = None
) -> Scene:
    # Nothing can be learnt from a box with no points, but nothing may be pasted into it either.
    scene = Scene(frame.points, frame.boxes, np.where(frame.box_points > 0, frame.labels, OTHER))
    if database is not None and any(how.paste):
        scene = sample_ground_truth(scene, database, how.paste, rng)
    points, boxes, labels = transform(scene, *draw(rng, how.flip, how.max_rotation, how.scale), how.pivot)
    # A pillar keeps its first points, which without the shuffle would be those of the highest beams.
    rows = rng.permutation(np.flatnonzero(within(points, how.point_range)))
    kept = (labels != OTHER) & within(boxes, how.point_range, axes=2)
    return Scene(points.take(rows, axis=0), boxes[kept], labels[kept])


def sample_ground_truth(
    scene: Scene, database: ObjectDatabase, counts: tuple[int, ...], rng: np.random.Generator
) -> Scene:
    """Add objects where they were scanned, in place of the points there, unless they touch another box."""
    drawn = [np.empty((0, 2), np.int64)]
    for label, choices in database.choices.items():
        wanted = counts[label] - np.count_nonzero(scene.labels == label) if label < len(counts) else 0
        chosen = rng.choice(choices, min(max(wanted, 0), len(choices)), replace=False)
        drawn.append(np.column_stack([chosen, np.full_like(chosen, label)]))
    indices, labels = rng.permutation(np.concatenate(drawn)).T  # so that no class always gives way
    free = _without_collisions(database.boxes[indices], scene.boxes)
    boxes = database.boxes[indices[free]]
    outside = first_box_of_points(torch.from_numpy(scene.points), torch.from_numpy(boxes)).numpy() < 0
    points = np.concatenate([scene.points.compress(outside, axis=0), *map(database.points_of, indices[free])])
    return Scene(points, np.concatenate([scene.boxes, boxes]), np.concatenate([scene.labels, labels[free]]))


def draw(
    rng: np.random.Generator, flip: bool, max_rotation: float, scale: tuple[float, float]
) -> tuple[bool, float, float]:
    """The mirror, angle and scale for `transform`."""
    return flip and rng.random() < 0.5, rng.uniform(-1, 1) * max_rotation, rng.uniform(*scale)


def transform(
    scene: Scene, mirror: bool, angle: float, scale: float, pivot: tuple[float, ...] = (0, 0, 0)
) -> Scene:
    """Mirror y, rotate about z and scale, in that order."""
    side, cos, sin = -1 if mirror else 1, scale * math.cos(angle), scale * math.sin(angle)
    points, boxes = scene.points.copy(), scene.boxes.copy()
    for rows in (points, boxes):
        x, y = rows[:, 0] - pivot[0], side * (rows[:, 1] - pivot[1])
        rows[:, 0], rows[:, 1] = cos * x - sin * y + pivot[0], sin * x + cos * y + pivot[1]
        rows[:, 2] = scale * (rows[:, 2] - pivot[2]) + pivot[2]
    boxes[:, 3:6] *= scale
    boxes[:, 6] = wrap(side * boxes[:, 6] + angle)
    return Scene(points, boxes, scene.labels)


def _without_collisions(candidates: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Whether each candidate is clear, seen from above, of the boxes present and of those taken before it."""
    footprints = torch.from_numpy(np.concatenate([present, candidates])[:, _FROM_ABOVE])
    touching = box_iou_rotated(footprints[len(present) :], footprints).numpy() > 0
    taken = np.arange(len(footprints)) < len(present)
    for place, row in enumerate(touching, start=len(present)):
        taken[place] = not (row & taken).any()
    return taken[len(present) :]


def _digest(frames: Sequence[Frame]) -> str:
    """Of all that decides the points, besides the scans' files."""
    parts = []
    for frame in frames:
        view = (frame.camera.projection, frame.camera.from_lidar, frame.camera.size) if frame.camera else ()
        parts += [frame.digest, frame.boxes, frame.box_points, *view]
    return digest_of(*parts)


def _cut_out(frames: Sequence[Frame], progress: Progress | None) -> np.ndarray:
    parts = [np.empty((0, 4), np.float32)]
    for done, frame in enumerate(frames, start=1):
        if frame.box_points.any():
            points = frame.points
            rows = points_of_boxes(points, frame.boxes)
            if list(map(len, rows)) != frame.box_points.tolist():
                raise InputError("has changed since it was checked", source=frame.source, hint="Start again.")
            parts.append(points[np.concatenate(rows)])
        if progress:
            progress(done, len(frames))
    return np.concatenate(parts)
