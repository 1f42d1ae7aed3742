"""A checked dataset of rotated boxes, and its samples."""

import math
from collections.abc import Callable
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from surefoot.data._dataset import Dataset, Sample, as_pixels
from surefoot.data._io.cache import ArrayCache
from surefoot.data._io.images import read_image
from surefoot.data._rotated.annotations import corners_of, given_objects, unusable
from surefoot.data._samples import Source, as_image, as_sample, naming, resolved
from surefoot.errors import InputError

NEEDS = ("image", "boxes", "labels")
NOT_RANDOM = "Boxes are read once, before training. To augment them at random, use transform=."
_LARGE_PIXELS = 2**21
_MEANING = "RGB, version 1"  # change it whenever a file would be read differently


class BoxSample(Sample):
    """An image and its objects. Pixel (row, column) covers x from column to column + 1, and y likewise.

    Attributes:
        size: The (height, width), after any EXIF rotation.
        polygons: `(N, 4, 2)` float64, as labelled.
        labels: `(N,)` int64.
        difficult: `(N,)` bool: trained on, but not scored.
    """

    _cache: ArrayCache | None = None

    def __init__(
        self,
        name: str,
        image: Source,
        size: tuple[int, int],
        polygons: np.ndarray,
        labels: np.ndarray,
        difficult: np.ndarray,
    ) -> None:
        self.name, self._image, self.size = name, image, size
        self.polygons, self.labels, self.difficult = polygons, labels, difficult

    @cached_property
    def boxes(self) -> np.ndarray:
        """`(N, 5)` float32: the smallest rectangle around each polygon, with `w >= h`."""
        import torch  # `surefoot check` does without it

        from surefoot.ops import polygons_to_boxes

        return polygons_to_boxes(torch.from_numpy(self.polygons)).float().numpy()

    @property
    def image(self) -> np.ndarray:
        with naming(self.name):
            source = resolved(self._image, as_pixels)
            if not isinstance(source, Path):
                pixels = as_image(source)
            elif self._cache and math.prod(self.size) > _LARGE_PIXELS:
                (pixels,) = self._cache.load([source], lambda: (read_image(source),))
            else:
                pixels = read_image(source)
            if pixels.shape[:2] != self.size:
                path = source if isinstance(source, Path) else None
                hint = (
                    "Its boxes may no longer fit. Check the dataset, and start again." if path else NOT_RANDOM
                )
                raise InputError("has changed its size since it was checked", source=path, hint=hint)
        return pixels

    def _with(self, **attributes: Any) -> Self:
        sample = copy(self)
        for name, value in attributes.items():
            setattr(sample, name, value)
        return sample


def in_memory(sample: Any, source: str, classes: int | None = None) -> BoxSample:
    """Any form of sample, checked and read. Boxes with no area or outside the image are dropped."""
    with naming(source):
        given = as_sample(sample, NEEDS)
        image = resolved(given._image, as_pixels)
        image = read_image(image) if isinstance(image, Path) else as_image(image)
        if np.shape(given.difficult) != given.labels.shape:  # left over from before boxes were dropped
            given.difficult = None
        boxes, labels, difficult = given_objects(given, classes)
    size, polygons = image.shape[:2], corners_of(boxes)
    kept = ~np.logical_or(*unusable(polygons, size))
    return BoxSample(given.name, image, size, polygons[kept], labels[kept], difficult[kept])


class RotatedDataset(Dataset):
    """Its splits are tuples of `BoxSample`. An image or object with an error is left out."""

    _class_rule = "within"
    task = "rotated"
    report: Any

    def _cached(self, folder: Path, alone: bool = False) -> Self:
        """Only large images are worth keeping, and each of those is always decoded by one process."""
        cache = ArrayCache(Path(folder), (np.dtype((np.uint8, 3)),), _MEANING, alone=True)
        return self._mapped(lambda sample: sample._with(_cache=cache))

    def _renumbered(self, numbers: np.ndarray, classes: tuple[str, ...]) -> Self:
        dataset = self._mapped(lambda sample: sample._with(labels=numbers[sample.labels]))
        dataset.classes = classes
        return dataset

    def _conform(self, sample: Any, source: str) -> BoxSample:
        return in_memory(sample, source, len(self.classes))

    def _mapped(self, change: Callable[[BoxSample], BoxSample]) -> Self:
        dataset = copy(self)
        dataset.splits = {split: tuple(map(change, samples)) for split, samples in self.splits.items()}
        return dataset
