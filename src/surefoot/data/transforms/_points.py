"""Transforms of a point cloud and its 3D boxes, over the functions that training uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from surefoot.data._clouds import checked_points
from surefoot.data._dataset import Dataset, Sample
from surefoot.data._lidar import augment, check
from surefoot.data._lidar.dataset import boxes_of, objects_of, points_of
from surefoot.data._samples import naming
from surefoot.data.transforms._basic import _bad_argument, check_scale, read_sample


@dataclass(frozen=True, kw_only=True)
class RandomFlipRotateScale:
    """Mirrors, rotates and scales `(P, 3)` or wider points, with their `(N, 7)` boxes if they have any.

    Columns after z stay as they are. Views are dropped, since their cameras no longer fit.

    Args:
        flip: Mirror y in half of the samples.
        max_rotation: The greatest rotation about z, either way, in radians.
        scale: The range of the factor.
        pivot: The `(x, y, z)` that stays where it is.

    Example:
        >>> sample = surefoot.data.Sample(points=[[3, 4, 1]], boxes=[[3, 4, 1, 4, 2, 1, 0]], labels=[0])
        >>> moved = RandomFlipRotateScale(max_rotation=0, scale=(2, 2))(sample, np.random.default_rng(0))
        >>> moved.points.tolist(), moved.boxes.tolist()
        ([[6.0, 8.0, 2.0]], [[6.0, 8.0, 2.0, 8.0, 4.0, 2.0, 0.0]])
    """

    flip: bool = True
    max_rotation: float = math.pi / 4
    scale: tuple[float, float] = (0.95, 1.05)
    pivot: tuple[float, float, float] = (0, 0, 0)

    def __post_init__(self) -> None:
        name = type(self).__name__
        check_scale(name, self.scale)
        if not (isinstance(self.max_rotation, Real) and 0 <= self.max_rotation <= 2 * math.pi):
            raise _bad_argument(name, "max_rotation", self.max_rotation, "from 0 to 2 pi radians")
        if not _holds(self.pivot, Real, 3):
            raise _bad_argument(name, "pivot", self.pivot, "(x, y, z)")

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        sample = read_sample(sample, type(self).__name__, "points")
        with naming(sample.name or type(self).__name__):
            points = checked_points(sample.points, (3, 4, 6, 7), "x, y, z and their attributes")
            boxes = boxes_of(np.empty(0) if sample.boxes is None else sample.boxes)
        scene = augment.Scene(points.astype(np.result_type(points, np.float32)), boxes, sample.labels)
        drawn = augment.draw(rng, self.flip, self.max_rotation, self.scale)
        points, boxes, _ = augment.transform(scene, *drawn, self.pivot)
        return sample.replace(points=points, boxes=None if sample.boxes is None else boxes, views=())


class GroundTruthSampling:
    """Pastes objects from a dataset's frames, with their points, into a sample that has 3D boxes.

    Each stands where it was scanned, in place of the points there, unless it would touch another box. The
    result has `(P, 4)` points, `(N, 7)` boxes and `(N,)` labels. Training does this too.

    Args:
        dataset: Its objects are cut out here, once, and kept in memory.
        counts: How many objects of a class to fill a sample up to: one number for all, or one for each.
        classes: Those to paste, in the order of the samples' labels. By default, those that training learns.
        split: The one that objects are taken from.
        min_points: Objects with fewer are not used.

    Example:
        >>> car = surefoot.data.Sample(points=[[9, 0, 0]] * 5, boxes=[[9, 0, 0, 4, 2, 1, 0]], labels=[0])
        >>> transform = GroundTruthSampling(surefoot.data.Dataset({"train": [car]}, ["car"]))
        >>> road = surefoot.data.Sample(points=np.zeros((20, 3)), boxes=[], labels=[])
        >>> pasted = transform(road, np.random.default_rng(0))
        >>> pasted.points.shape, pasted.boxes.shape
        ((25, 4), (1, 7))
    """

    def __init__(
        self,
        dataset: Dataset,
        counts: int | Sequence[int] = 15,
        *,
        classes: Sequence[str] | None = None,
        split: str = "train",
        min_points: int = 5,
    ) -> None:
        name = type(self).__name__
        if not (isinstance(dataset, Dataset) and dataset.task in (None, "lidar")):
            raise _bad_argument(name, "dataset", dataset, "a surefoot.data.Dataset with 3D boxes")
        own = check(dataset)
        assert own.report
        own.report.raise_for_errors()
        self.classes = own.choose_classes(classes)
        each: Any = (counts,) * len(self.classes) if isinstance(counts, Integral) else counts
        if not (_holds(each, Integral, len(self.classes)) and min(each, default=0) >= 0):
            raise _bad_argument(name, "counts", counts, f"a count, or one for each of {self.classes}")
        self.counts, self._known = tuple(each), own.classes
        frames = own._with_classes(self.classes).split(split)
        self._database = augment.ObjectDatabase.build(frames, None, min_points)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        sample = read_sample(sample, type(self).__name__, "points", "boxes", "labels")
        with naming(sample.name or type(self).__name__):
            scene = augment.Scene(points_of(sample), *objects_of(sample, self._known))
        pasted = augment.sample_ground_truth(scene, self._database, self.counts, rng)
        return sample.replace(**pasted._asdict(), difficult=None)

    def __repr__(self) -> str:
        return f"GroundTruthSampling({dict(zip(self.classes, self.counts, strict=True))})"


def _holds(value: Any, kind: type, count: int) -> bool:
    is_sized = isinstance(value, tuple | list) and len(value) == count
    return is_sized and all(isinstance(one, kind) for one in value)
