"""What each image and mask holds, read once and cached."""

from collections import Counter
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from surefoot.data._check import Scan, Scanner
from surefoot.data._io.folders import stamp
from surefoot.data._io.images import open_image
from surefoot.data._io.rasters import is_tiff
from surefoot.data._io.stored_images import Missing
from surefoot.data._report import (
    Finding,
    Findings,
)
from surefoot.data._samples import digest_of, image_facts
from surefoot.data._segmentation.dataset import (
    CACHE_VERSION,
    Pair,
    as_mask,
    read_mask_file,
)
from surefoot.errors import InputError

_MAX_COLOURS = 4096


class SampleFacts(NamedTuple):
    """What is in an image and its mask. `values`, the `colours` they show as, and `counts` run in parallel.

    They are free of any label map. Class inference and the check therefore share them, and an edited class
    list takes effect without a file being read again.
    """

    image_size: list[int]
    orientation: int
    mask_size: list[int]
    is_colour: bool
    has_palette: bool
    values: list[int]
    colours: list[int]
    counts: list[int]
    mask_digest: str
    image_bands: list[Any]  # as the last fields of `ImageFacts`
    nodata_counts: list[int]  # of `counts`, where the image has no value


MaskScan = Scan[Pair, SampleFacts]


def read_facts(pair: Pair, pixels: Any, labels: Any) -> SampleFacts | list[Finding]:
    failures, missing = Findings(), Missing()
    with failures.catching(pair.image):
        image = image_facts(pixels() if pair.embedded else pixels, missing)
    if failures and pair.drawn:
        return failures
    with failures.catching(pair.mask):
        if pair.drawn:
            mask = pair.drawn.draw(image.size, pair.name)
        else:
            mask = read_mask_file(labels) if isinstance(labels, Path) else as_mask(labels)
        if isinstance(labels, Path) and labels.suffix.lower() != ".npy" and not is_tiff(labels):
            with open_image(labels) as opened:
                opened.picture.verify()  # decoding skips PNG checksums, and a flipped bit is another label
        values, counts = _count(mask.values)
        if mask.is_colour and len(values) > _MAX_COLOURS:
            hint = "A mask has one flat colour per class. Are images and masks the right way round?"
            raise InputError(f"has {len(values)} colours, like a photograph", hint=hint)
    return failures or SampleFacts(
        image_size=list(image.size),
        orientation=image.orientation,
        mask_size=list(mask.values.shape),
        is_colour=mask.is_colour,
        has_palette=mask.palette is not None,
        values=values.tolist(),
        colours=mask.colours_of(values).tolist(),
        counts=counts.tolist(),
        mask_digest=digest_of(mask.values),
        image_bands=list(image[2:]),
        nodata_counts=_count_missing(mask.values, values, missing if mask.values.shape == image.size else []),
    )


def _count(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if values.dtype != np.uint8:
        return np.unique(values, return_counts=True)
    histogram = np.array(Image.fromarray(values).histogram())  # bincount would first copy to int64
    present = np.flatnonzero(histogram)
    return present, histogram[present]


def _count_missing(mask: np.ndarray, values: np.ndarray, missing: Missing) -> list[int]:
    totals = np.zeros(len(values), np.int64)
    for rows, flags in missing:
        found, counts = _count(mask[rows][flags][None])
        totals[np.searchsorted(values, found)] += counts
    return totals.tolist()


class _MaskScanner(Scanner[Pair, SampleFacts]):
    def key(self, sample: Pair) -> str:
        """Shapes count, and not their file, whose other images need not be drawn again when it changes."""
        return (
            f"{sample.image}\n{stamp(sample.image)}\n{sample.drawn.digest}"
            if sample.drawn
            else super().key(sample)
        )


MASKS = _MaskScanner(
    f"masks-{CACHE_VERSION}.v4",
    attrgetter("files"),
    lambda pair: read_facts(pair, pair.embedded or pair.image, pair.drawn or pair.mask),
    SampleFacts,
)


def total_pixels(scan: MaskScan, *, by_colour: bool = False) -> Counter[int]:
    pixels = Counter[int]()
    for facts in scan.facts.values():
        pixels.update(dict(zip(facts.colours if by_colour else facts.values, facts.counts, strict=True)))
    return pixels
