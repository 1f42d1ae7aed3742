"""Calling other libraries' transforms, and users' functions, as ours are called."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from surefoot.data._dataset import Sample
from surefoot.errors import InputError

Transform = Callable[[Sample, np.random.Generator], Any]

EXPECTED = (
    "A transform takes a surefoot.data.Sample, and perhaps a numpy Generator, and returns a Sample, as "
    "sample.replace(...) does. For segmentation it may instead take image and mask and return both, or be "
    "a pipeline of albumentations or torchvision."
)


def adapt(transform: Any, task: str) -> Transform:
    """What the result returns is in any of the forms that a dataset's samples may have."""
    libraries = {kind.__module__.partition(".")[0]: kind.__module__ for kind in type(transform).__mro__[::-1]}
    if not callable(transform) or isinstance(transform, type):
        given = f"the class {transform.__name__}" if isinstance(transform, type) else type(transform).__name__
        raise _refusal(f"is {given}, but must be a function or an object that can be called")
    if "albumentations" in libraries:
        if task == "segmentation":
            return partial(_by_keyword, transform)
        if task != "rotated":
            raise _refusal("is albumentations', which works on images, but the samples are clouds")
        if moving := next(_geometric(transform), None):
            raise _refusal(
                f"holds albumentations' {moving}, which would move the pixels but not the rotated boxes"
            )
        return partial(_on_pixels, transform)
    if "torchvision" in libraries:
        if task != "segmentation" or ".v2" not in libraries["torchvision"]:
            raise _refusal("would not move the labels: of torchvision's, only v2 works, and only on masks")
        return partial(_on_tensors, transform)
    parameters = inspect.signature(getattr(transform, "forward", transform)).parameters
    if task == "segmentation" and {"image", "mask"} <= parameters.keys():
        return partial(_by_keyword, transform)
    required = [one for one in parameters.values() if one.default is one.empty and "VAR" not in one.kind.name]
    takes_rng = len(required) > 1 or "rng" in list(parameters)[1:2]
    return transform if takes_rng else partial(_without_rng, transform)


def _refusal(problem: str) -> InputError:
    return InputError(problem, source="the transform", argument="transform", hint=EXPECTED)


def _geometric(transform: Any) -> Iterator[str]:
    """The names of the steps that do more than change pixel values."""
    if hasattr(transform, "transforms"):
        for step in transform.transforms:
            yield from _geometric(step)
    elif not any(kind.__name__ == "ImageOnlyTransform" for kind in type(transform).__mro__):
        yield type(transform).__name__


def _without_rng(transform: Any, sample: Sample, _rng: np.random.Generator) -> Any:
    return transform(sample)


def _by_keyword(transform: Any, sample: Sample, _rng: np.random.Generator) -> Any:
    return transform(image=sample.image, mask=sample.mask)


def _on_pixels(transform: Any, sample: Sample, _rng: np.random.Generator) -> Sample:
    return sample.replace(image=transform(image=sample.image)["image"])


def _on_tensors(transform: Any, sample: Sample, _rng: np.random.Generator) -> Any:
    from torchvision import tv_tensors

    mask = sample.mask if sample.mask.dtype == np.uint8 else sample.mask.astype(np.int32)
    return transform(tv_tensors.Image(sample.image.transpose(2, 0, 1)), tv_tensors.Mask(mask))
