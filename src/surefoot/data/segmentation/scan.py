"""What is in each image and mask.

The facts kept are free of any label map. Class inference and the check therefore share them, and an edited
class list takes effect without a file being read again.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from surefoot.data._io import cache as scanning
from surefoot.data._io.images import open_image, verify_image
from surefoot.data._report import Finding
from surefoot.data.segmentation.dataset import Sample
from surefoot.data.segmentation.masks import read_mask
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


Scan = scanning.Scan[Sample, SampleFacts]


def _read(sample: Sample) -> SampleFacts | list[Finding]:
    failures = []
    try:
        image = verify_image(sample.image)
    except InputError as error:
        failures.append(Finding.of(sample.image, error))
    try:
        mask = read_mask(sample.mask)
        with open_image(sample.mask) as opened:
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


scan_samples = scanning.Scanner(
    f"masks.v{CACHE_VERSION}", lambda sample: (sample.image, sample.mask), _read, SampleFacts
)
