"""Transforms that suit any task, and the checks that the random crops share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import cv2
import numpy as np

from surefoot.data._dataset import Sample
from surefoot.data._samples import as_image, naming
from surefoot.errors import InputError

_LUMA = np.array([0.299, 0.587, 0.114])
_MID_GREY = 115


class Compose:
    """Applies transforms in order, each to what the one before returned.

    Example:
        >>> transform = Compose([RandomScaledCrop((32, 32)), ColorJitter(0.2)])
        >>> sample = surefoot.data.Sample(np.zeros((48, 64, 3), np.uint8), np.zeros((48, 64), np.uint8))
        >>> transform(sample, np.random.default_rng(0)).image.shape
        (32, 32, 3)
    """

    def __init__(self, transforms: Iterable[Callable[[Sample, np.random.Generator], Sample]]) -> None:
        self.transforms = tuple(transforms) if isinstance(transforms, Iterable) else (None,)
        if not all(map(callable, self.transforms)):
            raise _bad_argument("Compose", "transforms", transforms, "a list of callables")

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        for transform in self.transforms:
            sample = transform(sample, rng)
            if not isinstance(sample, Sample):
                problem = f"returned {type(sample).__name__}, not a surefoot.data.Sample"
                source = getattr(transform, "__name__", type(transform).__name__)
                raise InputError(problem, source=source, hint="Return sample.replace(image=...).")
        return sample

    def __repr__(self) -> str:
        return f"Compose({list(self.transforms)})"


@dataclass(frozen=True)
class ColorJitter:
    """Scales the brightness, contrast and saturation of the `(H, W, 3)` image, each by `1 ± strength`.

    Example:
        >>> sample = surefoot.data.Sample(np.full((4, 4, 3), 100, np.uint8))
        >>> ColorJitter(0.4)(sample, np.random.default_rng(0)).image[0, 0].tolist()
        [114, 114, 114]
    """

    strength: float = 0.4

    def __post_init__(self) -> None:
        check_fraction("ColorJitter", "strength", self.strength)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        sample = read_sample(sample, "ColorJitter", "image")
        with naming(sample.name or "ColorJitter"):
            image = as_image(sample.image).copy()
        jitter_colours(image, rng, self.strength)
        return sample.replace(image=image)


def jitter_colours(image: np.ndarray, rng: np.random.Generator, strength: float) -> None:
    """Vary brightness, contrast and saturation in place, as one affine map, so that they cost one pass."""
    if not strength:
        return
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    mixing = saturation * np.eye(3) + (1 - saturation) * _LUMA
    offset = np.full((3, 1), (1 - contrast) * _MID_GREY)
    cv2.transform(image, brightness * np.hstack([contrast * mixing, offset]), dst=image)


def read_sample(sample: Any, source: str, *needs: str) -> Sample:
    """In memory, so that each of its files is read once."""
    if not isinstance(sample, Sample):
        raise InputError(f"was given {type(sample).__name__}, not a surefoot.data.Sample", source=source)
    sample = sample.replace()
    if missing := [name for name in needs if getattr(sample, name) is None]:
        raise InputError(f"needs a sample with {', '.join(needs)}, but it has no {missing[0]}", source=source)
    return sample


def check_size(source: str, size: Any) -> None:
    if not (_is_pair(size, Integral) and min(size) > 0):
        raise _bad_argument(source, "size", size, "(height, width) in pixels")


def check_scale(source: str, scale: Any) -> None:
    if not (_is_pair(scale, Real) and 0 < scale[0] <= scale[1] < np.inf):
        raise _bad_argument(source, "scale", scale, "(low, high) with 0 < low <= high")


def check_fraction(source: str, name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise _bad_argument(source, name, value, "from 0 to 1")


def _is_pair(value: Any, kind: type) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(one, kind) for one in value)


def _bad_argument(source: str, name: str, value: Any, allowed: str) -> InputError:
    problem = f"{name} is {value!r}, but must be {allowed}"
    return InputError(problem, source=source, argument=name, value=value, allowed=allowed)
