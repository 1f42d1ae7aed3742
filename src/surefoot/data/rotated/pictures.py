"""Reading a sample's pixels, without decoding a large image again for each crop."""

import math
from pathlib import Path

import numpy as np

from surefoot.data._io.cache import ArrayCache
from surefoot.data._io.images import read_image
from surefoot.data.rotated.dataset import Sample
from surefoot.errors import InputError

_LARGE_PIXELS = 2**21
_MEANING = "RGB, version 1"  # change it whenever a file would be read differently


class Pictures:
    """Given a `folder`, a large image is decoded into it once. Reading then costs only the pixels used."""

    def __init__(self, folder: Path | None = None) -> None:
        self._cache = ArrayCache(Path(folder), (np.dtype((np.uint8, 3)),), _MEANING) if folder else None

    def read(self, sample: Sample) -> np.ndarray:
        """`(H, W, 3)` uint8 RGB."""
        if self._cache and math.prod(sample.size) > _LARGE_PIXELS:
            (pixels,) = self._cache.load([sample.image], lambda: (read_image(sample.image),), alone=True)
        else:
            pixels = read_image(sample.image)
        if pixels.shape[:2] != sample.size:
            hint = "Its boxes may no longer fit. Check the dataset, and start again."
            raise InputError("has changed its size since it was checked", source=sample.image, hint=hint)
        return pixels
