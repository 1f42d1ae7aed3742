"""Taking samples from a user's or a plugin's code, in whichever form it gives them."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from surefoot._files import user_path
from surefoot.data._classes import checked_names
from surefoot.data._dataset import FIELDS, Dataset, Sample, as_array, as_pixels
from surefoot.data._io.cache import Scanner
from surefoot.data._io.images import ImageFacts, verify_image
from surefoot.data._report import Finding
from surefoot.errors import InputError

Source = Path | Callable[[], Any] | np.ndarray

# One for every split, since two are often subsets of one torch Dataset.
_user_code = threading.RLock()


def _unlock_in_child() -> None:
    global _user_code
    _user_code = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


class UserSplit:
    """Any sequence or map-style torch Dataset. It remembers the names of the samples that it has fetched."""

    def __init__(self, split: str, items: Any, needs: tuple[str, ...]) -> None:
        self._split, self._items, self._needs = split, items, needs
        self._length = len(items)
        self._names: dict[int, str] = {}
        self.is_fixed = type(items) in (list, tuple)

    def __len__(self) -> int:
        return self._length

    def name(self, index: int) -> str:
        return self._names.get(index) or f"{self._split}[{index}]"

    def fetch(self, index: int) -> Sample:
        with naming(self.name(index)), _user_code:  # which Pillow's lazy decoding needs too
            sample = as_sample(_call(lambda: self._items[index]), self._needs)
        if sample.name:
            self._names[index] = sample.name
        sample.name = self.name(index)
        return sample


class OwnSplit(UserSplit):
    """A built-in format's samples, which are already as `fetch` would make them."""

    def name(self, index: int) -> str:
        return self._items[index].name

    def fetch(self, index: int) -> Sample:
        return self._items[index]


def user_splits(dataset: Dataset, needs: tuple[str, ...], only: str | None = None) -> dict[str, UserSplit]:
    """Those that are not empty. `needs` are the attributes that each sample must have."""
    checked_names(dataset.classes, dataset._source)
    splits = {name: UserSplit(name, items, needs) for name, items in dataset.splits.items() if len(items)}
    if not splits:
        raise InputError("holds no samples", source=dataset._source)
    return {name: splits[name] for name in dataset._parts(only)} if only else splits


def as_sample(item: Any, needs: tuple[str, ...]) -> Sample:
    """A new `Sample`, whose image and mask are each a `Source` or None."""
    takes_pairs = needs == ("image", "mask")
    forms = f"a surefoot.data.Sample or a dict, with {', '.join(needs)}"
    forms += ", or an (image, mask) pair" * takes_pairs
    if isinstance(item, Mapping):
        item = Sample(**{key: item[key] for key in FIELDS if key in item})
    elif takes_pairs and isinstance(item, tuple | list) and len(item) == 2:
        item = Sample(*item)
    elif not isinstance(item, Sample):
        length = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise InputError(f"is of type {type(item).__name__}{length}, but must be {forms}", allowed=forms)
    given = item._given()
    if missing := [name for name in needs if given[name] is None]:
        raise InputError(f"has no {missing[0]}", allowed=forms, hint=f"A sample is {forms}.")
    given["image"], given["mask"] = _source(given["image"], as_pixels), _source(given["mask"], as_array)
    return Sample(**given)


def _source(value: Any, convert: Callable[[Any], np.ndarray]) -> Source | None:
    if value is None or callable(value):
        return value
    return user_path(value) if isinstance(value, str | PathLike) else convert(value)


def resolved(source: Source, convert: Callable[[Any], np.ndarray]) -> Path | np.ndarray:
    """With a function replaced by what it returns."""
    if not callable(source):
        return source
    with _user_code:
        if (value := _call(source)) is None:
            raise InputError("has a function that returned None, not an array or a path")
        return user_path(value) if isinstance(value, str | PathLike) else convert(value)


def _call(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (InputError, MemoryError):
        raise
    except Exception as error:
        hint = "Fetch it from your own dataset to see the traceback."
        raise InputError(f"fetching it raised {type(error).__name__}: {error}", hint=hint) from error


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Name `source` in an error that names no file."""
    try:
        yield
    except InputError as error:
        error.source = error.source or source
        raise


def as_image(image: np.ndarray) -> np.ndarray:
    """As `(H, W, 3)` uint8. Floats are refused, since their scale could only be guessed."""
    if image.dtype != np.uint8:
        hint = "Give pixels from 0 to 255, without ToTensor or Normalize: Surefoot normalises them itself."
        raise InputError(f"the image is {image.dtype}, but must be uint8", allowed="uint8", hint=hint)
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not pixels.size:
        allowed = "(H, W, 3), (3, H, W) or (H, W)"
        problem = f"the image has the shape {image.shape}, but must be {allowed}"
        hint = "Give one RGB or grey image; image[..., :3] drops alpha."
        raise InputError(problem, allowed=allowed, hint=hint)
    return np.ascontiguousarray(pixels) if pixels.shape[2] == 3 else np.repeat(pixels, 3, axis=2)


def image_facts(image: Path | np.ndarray) -> ImageFacts:
    """Raise where reading it would."""
    return verify_image(image) if isinstance(image, Path) else ImageFacts(as_image(image).shape[:2], 1)


def _facts_or_error(image: Path) -> ImageFacts | list[Finding]:
    try:
        return verify_image(image)
    except InputError as error:
        return [Finding.of(image, error)]


scan_images = Scanner[Path, ImageFacts](
    "images.v3", lambda image: [image], _facts_or_error, lambda size, turn: ImageFacts(tuple(size), turn)
)
