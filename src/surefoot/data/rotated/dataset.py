"""A dataset of rotated boxes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from surefoot.data._classes import class_key
from surefoot.data._report import Finding, first_few
from surefoot.data._splits import choose_split
from surefoot.errors import InputError


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and its objects. Pixel (row, column) covers x from column to column + 1, and y likewise.

    Attributes:
        name: Unique in its split.
        size: The upright (height, width).
        polygons: `(N, 4, 2)` float64, as labelled.
        labels: `(N,)` int64.
        difficult: `(N,)` bool: trained on, but not scored.
    """

    name: str
    image: Path
    size: tuple[int, int]
    polygons: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    difficult: np.ndarray = field(repr=False)

    @cached_property
    def boxes(self) -> np.ndarray:
        """`(N, 5)` float32: the smallest rectangle around each polygon, with `w >= h`."""
        import torch  # `surefoot check` does without it

        from surefoot.ops import polygons_to_boxes

        return polygons_to_boxes(torch.from_numpy(self.polygons)).float().numpy()


@dataclass(frozen=True, eq=False)
class RotatedDataset:
    """Labelled images, in splits named "train", "val" and "test".

    Attributes:
        findings: What was noticed while reading it. An image or object with an error is left out.
        cached: Whether every image was known from an earlier check.
    """

    format: str
    root: Path
    classes: tuple[str, ...]
    splits: dict[str, tuple[Sample, ...]] = field(repr=False)
    findings: tuple[Finding, ...] = field(default=(), repr=False)
    cached: bool = False

    def split(self, name: str) -> tuple[Sample, ...]:
        return choose_split(self.splits, name, self.root)

    def class_counts(self, split: str) -> np.ndarray:
        labels = np.concatenate([np.empty(0, np.int64), *(sample.labels for sample in self.splits[split])])
        return np.bincount(labels, minlength=len(self.classes))

    def with_classes(self, classes: tuple[str, ...] | list[str]) -> Self:
        """The same dataset, with its labels numbered as a model's `classes` are."""
        known = {class_key(name): number for number, name in enumerate(classes)}
        numbers = np.array([known.get(class_key(name), -1) for name in self.classes], np.int64)
        used = sum(map(self.class_counts, self.splits)) > 0
        if unknown := [self.classes[label] for label in np.flatnonzero(used & (numbers < 0))]:
            raise InputError(
                f"has objects of classes that the model lacks: {first_few(unknown)}",
                source=self.root,
                hint=f"The model's classes are {first_few(classes, 20)}.",
            )
        splits = {
            split: tuple(replace(sample, labels=numbers[sample.labels]) for sample in samples)
            for split, samples in self.splits.items()
        }
        return replace(self, classes=tuple(classes), splits=splits)
