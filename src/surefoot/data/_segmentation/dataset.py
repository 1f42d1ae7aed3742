"""Segmentation datasets, as a format lists them and as they are once checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from surefoot.data._dataset import Dataset, LazySplit, Sample, as_array, as_pixels
from surefoot.data._io.cache import ArrayCache
from surefoot.data._io.images import read_image, verify_image
from surefoot.data._io.masks import read_mask
from surefoot.data._report import Finding
from surefoot.data._samples import UserSplit, as_image, as_sample, naming, resolved
from surefoot.data._segmentation.labels import LabelMap, as_mask, plain_label_map
from surefoot.data._segmentation.scan import CACHE_VERSION, Scan
from surefoot.errors import InputError

NEEDS = ("image", "mask")
# Is given a way to scan every file, which it takes only if it must.
ChooseLabels = Callable[[Callable[[], Scan]], tuple[LabelMap, list[Finding]]]


class Pair(NamedTuple):
    """`name` is unique in its split, and holds slashes where the images are in subfolders."""

    name: str
    image: Path
    mask: Path


class MaskFiles(Dataset):
    """What a built-in format's `read` gives. If the masks decide the classes, the check finds them."""

    def __init__(
        self,
        splits: Mapping[str, Sequence[Pair]],
        labels: LabelMap | ChooseLabels,
        findings: Iterable[Finding],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        samples = {
            split: tuple(Sample(pair.image, pair.mask, name=pair.name) for pair in pairs)
            for split, pairs in splits.items()
        }
        super().__init__(samples, labels.classes if isinstance(labels, LabelMap) else (), defaults=defaults)
        self.labels, self._findings = labels, tuple(findings)


class MaskSample(Sample):
    """Its mask holds classes or `ignore_index`. Without a `label_map`, the given one already does."""

    def __init__(self, given: Sample, label_map: LabelMap | None, cache: ArrayCache | None = None) -> None:
        self._image, self._mask, self.name = given._image, given._mask, given.name
        self._label_map = label_map
        self._cache = cache if isinstance(self._image, Path) and isinstance(self._mask, Path) else None

    @property
    def image(self) -> np.ndarray:
        return self._both()[1] if self._cache else self._read_image()

    @property
    def mask(self) -> np.ndarray:
        return self._both()[0] if self._cache else self._read_mask()

    def replace(self, **changes: Any) -> Sample:
        mask, image = self._both()
        sample = Sample(image, mask, name=self.name)
        return sample.replace(**changes) if changes else sample

    def _both(self) -> tuple[np.ndarray, ...]:
        return self._cache.load((self._image, self._mask), self._decode) if self._cache else self._decode()

    def _decode(self) -> tuple[np.ndarray, np.ndarray]:
        image, mask = self._read_image(), self._read_mask()
        if mask.shape != image.shape[:2]:
            path = self._image if isinstance(self._image, Path) else None
            error = size_error(
                mask.shape, image.shape[:2], path, verify_image(path).orientation if path else 1
            )
            with naming(str(self._mask) if isinstance(self._mask, Path) else self.name):
                raise error
        return mask, image

    def _read_image(self) -> np.ndarray:
        with naming(self.name):
            source = resolved(self._image, as_pixels)
            return read_image(source) if isinstance(source, Path) else as_image(source)

    def _read_mask(self) -> np.ndarray:
        if self._label_map is None:
            return self._mask
        with naming(self.name):
            source = resolved(self._mask, as_array)
            if isinstance(source, Path):
                return self._label_map.apply(read_mask(source), source)
            return self._label_map.apply(as_mask(source), self.name)


class SegmentationDataset(Dataset):
    """A checked dataset. Each index of a split fetches once, so a random image and mask belong together.

    Attributes:
        palette: A colour for each class.
        mask_values: The value that each class has in the dataset's own mask files.
        ignore_index: 255, or 65535 with more than 255 classes.
    """

    task = "segmentation"
    report: Any

    def __init__(self, sources: Mapping[str, UserSplit], label_map: LabelMap) -> None:
        splits = {
            split: LazySplit(partial(_fetch, source, label_map), source.name, range(len(source)))
            for split, source in sources.items()
        }
        super().__init__(splits, label_map.classes)
        self._label_map, self._plain_labels = label_map, plain_label_map(label_map.classes)
        self.palette, self.mask_values = label_map.palette, label_map.mask_values
        self.ignore_index = label_map.ignore_index

    def _cached(self, folder: Path, alone: bool = False) -> Self:
        pixels = (np.min_scalar_type(self.ignore_index), np.dtype((np.uint8, 3)))
        meaning = (CACHE_VERSION, self._label_map.by_colour, sorted(self._label_map.meanings.items()))
        cache, dataset = ArrayCache(Path(folder), pixels, repr(meaning), alone=alone), copy(self)
        dataset.splits = {
            split: LazySplit(partial(_fetch_cached, samples, cache), samples.name, range(len(samples)))
            for split, samples in self.splits.items()
        }
        return dataset

    def _conform(self, sample: Any, source: str) -> MaskSample:
        with naming(source):
            given = as_sample(sample, NEEDS)
        name, given.name = given.name, source
        return MaskSample(MaskSample(given, self._plain_labels).replace(name=name), None)


def _fetch(source: UserSplit, label_map: LabelMap, index: int) -> MaskSample:
    return MaskSample(source.fetch(index), label_map)


def _fetch_cached(samples: LazySplit, cache: ArrayCache, index: int) -> MaskSample:
    sample = samples[index]
    return MaskSample(sample, sample._label_map, cache)


def size_error(
    mask_size: tuple[int, ...], image_size: tuple[int, ...], image: Path | str | None, orientation: int
) -> InputError:
    hint = "Export the mask at the image's size, or resize it with nearest-neighbour sampling."
    if mask_size == image_size[::-1]:
        hint = "Width and height are swapped: one of the two has been rotated."
        if orientation >= 5:
            hint = "The image has an EXIF rotation that the mask lacks. Remove the tag, or rotate the mask."
    mask_text, image_text = (f"{size[1]}x{size[0]}" for size in (mask_size, image_size))
    name = f" {image.name}" if isinstance(image, Path) else ""
    problem = f"the mask's size is {mask_text}, but its image{name} is {image_text}"
    return InputError(problem, value=mask_size, allowed=image_text, hint=hint)
