"""Images and clouds that are given to `predict`, and turning image bytes into a network's input."""

import math
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from surefoot._files import user_path
from surefoot._runtime.arguments import bad_argument
from surefoot.data import Sample
from surefoot.data._bands import Bands
from surefoot.data._dataset import as_pixels
from surefoot.data._io.images import image_size
from surefoot.data._samples import naming, resolved
from surefoot.errors import InputError

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
_TRIAL_SIDE = 64
_MOST_SHRINKING = 128  # torch's CUDA kernel runs out of shared memory from about 180 times.
_FARTHEST_IN_HALVES = 1000  # deviations


def given_array(sample: Any, field: str) -> np.ndarray:
    """`field` is "image" or "points"."""
    value = getattr(sample, field) if isinstance(sample, Sample) else sample
    if not isinstance(value, np.ndarray | Tensor | Image.Image):
        is_path = isinstance(value, str | PathLike)
        hint = (
            "For files and folders, use predict_files." if is_path else "Give one sample, or a list of them."
        )
        raise bad_argument("predict", f"the {field}", type(value).__name__, "an array or a tensor", hint)
    return as_pixels(value)


def given_image(sample: Any, bands: Bands) -> tuple[np.ndarray, np.ndarray | None]:
    """As `Windows.read` gives it to a run with these bands, from any form that training takes."""
    with naming("predict"):
        own = sample._given()["image"] if isinstance(sample, Sample) else None
        return bands.open(given_array(sample, "image") if own is None else resolved(own, as_pixels)).read()


def pixels_in(sample: Sample) -> int:
    """Those of its image, without decoding it. 0 if only reading it can tell."""
    if size := getattr(sample, "size", None):
        return size[0] * size[1]
    if isinstance(sample._image, str | PathLike):
        with suppress(InputError):
            return math.prod(image_size(user_path(sample._image)))
    return math.prod(sorted(getattr(sample._image, "shape", [0]))[-2:])


def corner_of(images: Tensor) -> Tensor:
    """Enough of `(N, bands, H, W)` images for a trial run."""
    return images[:1, :, :_TRIAL_SIDE, :_TRIAL_SIDE]


def resized(inputs: Tensor, size: tuple[int, int]) -> Tensor:
    """`(N, bands, H, W)` floats at another size: bilinear, and antialiased if they shrink."""
    if size == (own := inputs.shape[2:]):
        return inputs
    tall, wide = (
        16 * new if old > _MOST_SHRINKING * new else old for old, new in zip(own, size, strict=True)
    )
    shrinks = size[0] < own[0] or size[1] < own[1]
    return F.interpolate(resized(inputs, (tall, wide)), size, mode="bilinear", antialias=shrinks)


class Normalizer:
    """Turns `(N, H, W, bands)` bytes, in one kernel, or floats into channels-last floats. NaN becomes 0.

    With `for_float16`, outliers are clamped: one that overflowed would make a whole batch NaN.
    """

    def __init__(
        self,
        device: torch.device,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        *,
        for_float16: bool = False,
    ) -> None:
        self.mean, self.std, self._for_float16 = tuple(mean), tuple(std), for_float16
        self._scale = 1 / torch.tensor(self.std, device=device)
        self._offset = -torch.tensor(self.mean, device=device) * self._scale

    def __call__(self, images: Tensor) -> Tensor:
        normalised = torch.addcmul(self._offset, images, self._scale)
        if images.is_floating_point():
            normalised.nan_to_num_(0.0, 0.0, 0.0)
            if self._for_float16:
                normalised.clamp_(-_FARTHEST_IN_HALVES, _FARTHEST_IN_HALVES)
        return normalised.permute(0, 3, 1, 2)
