"""A dataset of LiDAR scans with 3D boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from surefoot.data._classes import class_key
from surefoot.data._io.clouds.files import read_points
from surefoot.data._report import Finding, first_few
from surefoot.data._splits import choose_split
from surefoot.data.lidar.camera import Camera
from surefoot.data.lidar.kitti_objects import KITTI_CLASSES, KittiObjects
from surefoot.errors import InputError, _unknown_name

OTHER = -1
_SCORED_BY_KITTI = KITTI_CLASSES[:3]


@dataclass(frozen=True, eq=False)
class Frame:
    """A scan and its objects.

    Attributes:
        name: Unique in its split.
        camera: In KITTI's layout, where only what it sees is labelled.
        objects: In KITTI's layout, the label file as it is, for scoring.
        boxes: `(N, 7)` float32.
        labels: `(N,)` int64. `OTHER` marks an object of a class that is not being learnt.
        box_points: `(N,)`: how many points each box holds.
    """

    name: str
    cloud: Path
    camera: Camera | None = field(default=None, repr=False)
    image: Path | None = None
    objects: KittiObjects | None = field(default=None, repr=False)
    boxes: np.ndarray = field(default_factory=partial(np.empty, (0, 7), np.float32), repr=False)
    labels: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64), repr=False)
    box_points: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64), repr=False)

    def points(self) -> np.ndarray:
        """`(P, 4)` float32: the points that are finite and, if there is a camera, in its view."""
        return self.in_view(finite(read_points(self.cloud)))

    def in_view(self, points: np.ndarray) -> np.ndarray:
        return points.compress(self.camera.sees(points), axis=0) if self.camera else points


def all_boxes(frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `boxes`, `labels` and `box_points` of the frames, end to end."""
    parts = [(one.boxes, one.labels, one.box_points) for one in (Frame("", Path()), *frames)]
    boxes, labels, box_points = map(np.concatenate, zip(*parts, strict=True))
    return boxes, labels, box_points


def finite(points: np.ndarray) -> np.ndarray:
    good = np.isfinite(points)
    return points if good.all() else points.compress(good.all(1), axis=0)


@dataclass(frozen=True, eq=False)
class LidarDataset:
    """Labelled frames, in splits named "train", "val" and "test".

    Attributes:
        findings: What was noticed while reading it. A frame with an error is left out.
    """

    format: str
    root: Path
    classes: tuple[str, ...]
    splits: dict[str, tuple[Frame, ...]] = field(repr=False)
    findings: tuple[Finding, ...] = field(default=(), repr=False)

    def split(self, name: str) -> tuple[Frame, ...]:
        """Besides its own splits there is "trainval", which joins two."""
        if name.lower() == "trainval":
            return tuple({frame.cloud: frame for frame in self.split("train") + self.split("val")}.values())
        return choose_split(self.splits, name, self.root)

    def class_counts(self, split: str) -> np.ndarray:
        _, labels, _ = all_boxes(self.splits[split])
        return np.bincount(labels[labels != OTHER], minlength=len(self.classes))

    def choose_classes(self, names: Sequence[str] | None = None) -> tuple[str, ...]:
        """`names` as the dataset spells them. By default all its classes, or those that KITTI scores."""
        if not names:
            is_kitti = self.format == "kitti" and set(self.classes) <= set(KITTI_CLASSES)
            return (
                is_kitti and tuple(one for one in _SCORED_BY_KITTI if one in self.classes)
            ) or self.classes
        spellings = {class_key(name): name for name in self.classes}
        if unknown := [name for name in names if class_key(name) not in spellings]:
            raise _unknown_name("class", unknown[0], self.classes, str(self.root))
        return tuple(dict.fromkeys(spellings[class_key(name)] for name in names))

    def with_classes(self, classes: Sequence[str]) -> Self:
        """The same dataset, with its labels numbered as a model's `classes` are."""
        known = {class_key(name): number for number, name in enumerate(classes)}
        # The last entry is for labels that are already OTHER.
        numbers = np.array([*(known.get(class_key(name), OTHER) for name in self.classes), OTHER], np.int64)
        if self.classes and (numbers == OTHER).all():
            problem = f"has none of the model's classes: {first_few(classes, 20)}"
            raise InputError(problem, source=self.root, hint=f"It has {first_few(self.classes, 20)}.")
        splits = {
            split: tuple(replace(frame, labels=numbers[frame.labels]) for frame in frames)
            for split, frames in self.splits.items()
        }
        return replace(self, classes=tuple(classes), splits=splits)
