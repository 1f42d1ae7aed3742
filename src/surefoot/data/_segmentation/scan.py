"""What is in each image and mask.

The facts kept are free of any label map. Class inference and the check therefore share them, and an edited
class list takes effect without a file being read again.
"""

from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from surefoot.data._dataset import as_array, as_pixels
from surefoot.data._io import cache as scanning
from surefoot.data._io.images import open_image
from surefoot.data._io.masks import read_mask
from surefoot.data._report import Finding
from surefoot.data._samples import UserSplit, image_facts, resolved
from surefoot.data._segmentation.labels import as_mask
from surefoot.errors import InputError

CACHE_VERSION = 2  # raise it whenever a file would be read differently
MAX_COLOURS = 4096


class SampleFacts(NamedTuple):
    """`values`, the `colours` that they show as, and their pixel `counts` run in parallel."""

    image_size: list[int]
    orientation: int
    mask_size: list[int]
    is_colour: bool
    has_palette: bool
    values: list[int]
    colours: list[int]
    counts: list[int]


class Where(NamedTuple):
    """A sample's files, or its name for what is in memory. `place` then tells namesakes apart."""

    image: Path | str
    mask: Path | str
    place: tuple[str, int] | None = None


Scan = scanning.Scan[Where, SampleFacts]


class Survey:
    """Fetches each sample once. What is in memory is measured at once, and files are left for `scan`."""

    def __init__(
        self, sources: Mapping[str, UserSplit], root: Path | None, progress: scanning.Progress | None
    ) -> None:
        self._root, self._progress = root, progress
        self._facts: dict[Where, SampleFacts] = {}
        self._failures: list[Finding] = []
        self._earlier: Scan | None = None
        self._done, self._total = 0, sum(map(len, sources.values()))
        self.splits = {
            split: [self._visit(source, (split, index)) for index in range(len(source))]
            for split, source in sources.items()
        }

    def scan(self, splits: tuple[str, ...] = ()) -> Scan:
        files = [one for split in splits or self.splits for one in self.splits[split] if not one.place]
        # Some splits get a cache of their own, or the whole dataset's would be cut down to them.
        key = self._root and self._root.joinpath(*splits)
        scan = self._earlier = _scan_files(key, files, progress=self._progress, earlier=self._earlier)
        cached = scan.cached and not (self._facts or self._failures)
        return Scan(scan.facts | self._facts, (*scan.failures, *self._failures), cached, scan.stamps)

    def _visit(self, source: UserSplit, place: tuple[str, int]) -> Where:
        self._done += 1
        try:
            sample = source.fetch(place[1])
            image, mask = resolved(sample._image, as_pixels), resolved(sample._mask, as_array)
        except InputError as error:
            name = source.name(place[1])
            self._failures.append(Finding.of(error.source or name, error))
            return Where(name, name, place)
        if isinstance(image, Path) and isinstance(mask, Path):
            return Where(image, mask)
        image_name, mask_name = (one if isinstance(one, Path) else sample.name for one in (image, mask))
        where = Where(image_name, mask_name, place)
        if isinstance(facts := _read(where, image, mask), list):
            self._failures += facts
        else:
            self._facts[where] = facts
        if self._progress:
            self._progress(self._done, self._total)
        return where


def _read(sample: Where, pixels: Any, labels: Any) -> SampleFacts | list[Finding]:
    failures = []
    try:
        image = image_facts(pixels)
    except InputError as error:
        failures.append(Finding.of(sample.image, error))
    try:
        mask = read_mask(labels) if isinstance(labels, Path) else as_mask(labels)
        if isinstance(labels, Path):
            with open_image(labels) as opened:
                opened.picture.verify()  # decoding skips PNG checksums, and a flipped bit is another label
        values, counts = _count(mask.values)
        if mask.is_colour and len(values) > MAX_COLOURS:
            hint = "A mask has one flat colour per class. Are images and masks the right way round?"
            raise InputError(f"has {len(values)} colours, like a photograph", hint=hint)
    except InputError as error:
        failures.append(Finding.of(sample.mask, error))
    return failures or SampleFacts(
        image_size=list(image.size),
        orientation=image.orientation,
        mask_size=list(mask.values.shape),
        is_colour=mask.is_colour,
        has_palette=mask.palette is not None,
        values=values.tolist(),
        colours=mask.colours_of(values).tolist(),
        counts=counts.tolist(),
    )


def _count(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if values.dtype != np.uint8:
        return np.unique(values, return_counts=True)
    histogram = np.array(Image.fromarray(values).histogram())  # bincount would first copy to int64
    present = np.flatnonzero(histogram)
    return present, histogram[present]


_scan_files = scanning.Scanner[Where, SampleFacts](
    f"masks.v{CACHE_VERSION}",
    itemgetter(0, 1),
    lambda where: _read(where, where.image, where.mask),
    SampleFacts,
)
