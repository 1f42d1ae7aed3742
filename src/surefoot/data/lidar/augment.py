"""Making a training scene of a frame: pasted objects, then a flip, a turn and a change of scale."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from surefoot.data.lidar.boxes import within, wrap
from surefoot.data.lidar.database import ObjectDatabase
from surefoot.data.lidar.dataset import OTHER, Frame
from surefoot.ops import box_iou_rotated, first_box_of_points

_FROM_ABOVE = [0, 1, 3, 4, 6]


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
        rotate: The greatest turn about the vertical, in radians.
        scale: The least and the greatest factor.
        pivot: The place that stays where it is: the sensor, if that is the origin.
    """

    point_range: tuple[float, ...]
    paste: tuple[int, ...] = ()
    flip: bool = True
    rotate: float = math.pi / 4
    scale: tuple[float, float] = (0.95, 1.05)
    pivot: tuple[float, ...] = (0, 0, 0)


def training_scene(
    frame: Frame, rng: np.random.Generator, how: Augmentation, database: ObjectDatabase | None = None
) -> Scene:
    # Nothing can be learnt from a box with no points, but nothing may be pasted into it either.
    scene = Scene(frame.points(), frame.boxes, np.where(frame.box_points > 0, frame.labels, OTHER))
    if database is not None and any(how.paste):
        scene = paste_objects(scene, database, how.paste, rng)
    mirror = how.flip and rng.random() < 0.5
    angle, scale = rng.uniform(-1, 1) * how.rotate, rng.uniform(*how.scale)
    points, boxes, labels = transform(scene, mirror, angle, scale, how.pivot)
    # A pillar keeps its first points, which without the shuffle would be those of the highest beams.
    rows = rng.permutation(np.flatnonzero(within(points, how.point_range)))
    kept = (labels != OTHER) & within(boxes, how.point_range, axes=2)
    return Scene(points.take(rows, axis=0), boxes[kept], labels[kept])


def paste_objects(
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


def transform(
    scene: Scene, mirror: bool, angle: float, scale: float, pivot: tuple[float, ...] = (0, 0, 0)
) -> Scene:
    """Mirror y, turn about z and scale, in that order."""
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
