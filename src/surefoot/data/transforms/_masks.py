"""Random scaling, cropping and flipping of an image with its labels.

The window is chosen in the source, in whole pixels, and only it is read and resized. The cost therefore
follows the crop size and the scale, never the size of the image.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from surefoot.data._bands import Bands, Windows, resized
from surefoot.data._dataset import Sample
from surefoot.data._samples import as_bands, naming
from surefoot.data._segmentation.dataset import as_mask, size_error
from surefoot.data.transforms._basic import check_fraction, check_scale, check_size, read_sample
from surefoot.errors import InputError

_WINDOW_TRIES = 10
_PROBES_PER_AXIS = 24


@dataclass(frozen=True)
class RandomScaledCrop:
    """A crop of a randomly scaled `(H, W, bands)` image and its `(H, W)` mask, as segmentation trains on.

    Where the image is too small, the rest is grey and unlabelled. That is 255 if the mask is uint8 or
    bool. Any other may have a class 255, so it comes back as uint16, with 65535 there and for -1. Any
    image but 8-bit RGB comes back as float32, with NaN there.

    Args:
        size: The crop's (height, width).
        scale: The range of the factor by which the image is enlarged.
        flip: Mirror half of the crops.
        max_class_fraction: Up to ten places are tried, for one where no class covers more than this.

    Example:
        >>> sample = surefoot.data.Sample(np.zeros((48, 64, 3), np.uint8), np.ones((48, 64), np.uint8))
        >>> crop = RandomScaledCrop((64, 64), scale=(1, 1))(sample, np.random.default_rng(0))
        >>> crop.image.shape, np.unique(crop.mask).tolist()
        ((64, 64, 3), [1, 255])
    """

    size: tuple[int, int]
    _: KW_ONLY
    scale: tuple[float, float] = (0.5, 2.0)
    flip: bool = True
    max_class_fraction: float = 1.0

    def __post_init__(self) -> None:
        check_size("RandomScaledCrop", self.size)
        check_scale("RandomScaledCrop", self.scale)
        check_fraction("RandomScaledCrop", "max_class_fraction", self.max_class_fraction)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        sample = read_sample(sample, "RandomScaledCrop", "image", "mask")
        with naming(sample.name or "RandomScaledCrop"):
            image, labels = as_bands(sample.image), as_mask(sample.mask).values
            if labels.shape != image.shape[:2]:
                raise size_error(labels.shape, image.shape[:2])
        if sample.mask.dtype != np.uint8 and sample.mask.dtype != bool:
            labels = labels.astype(np.uint16, copy=False)  # There may be a class 255.
        bands = Bands.of(image)
        out_image, out_labels = (
            np.empty((*self.size, bands.count), bands.dtype),
            np.empty(self.size, labels.dtype),
        )
        ignored = np.iinfo(labels.dtype).max
        random_crop(
            image, labels, rng, **vars(self), ignore_index=ignored, out_image=out_image, out_labels=out_labels
        )
        return sample.replace(image=out_image, mask=out_labels)


class _Span(NamedTuple):
    """Along one axis: this many source pixels become this many pixels of the crop."""

    source: int
    target: int


def random_crop(
    image: np.ndarray | Windows,
    labels: Any,
    rng: np.random.Generator,
    *,
    size: tuple[int, int],
    scale: tuple[float, float],
    flip: bool,
    ignore_index: int,
    max_class_fraction: float = 1.0,
    out_image: np.ndarray,
    out_labels: np.ndarray,
) -> None:
    """Write a random view of `image` (HWC) and its `labels` into `out_image` and `out_labels`.

    The view is `size` (height, width) pixels of the image scaled by a factor drawn uniformly from `scale`,
    mirrored half of the time if `flip`. A scaled image smaller than that lands at a random place among
    padding and `ignore_index`. Up to ten windows are tried for one in which no class has more than
    `max_class_fraction` of the labelled pixels; failing that, the most balanced is taken.
    """
    image = image if isinstance(image, Windows) else Windows.of(image, Bands.of(image))
    _check(image, labels, size, scale, out_image, out_labels)
    labels = np.asarray(labels) if isinstance(labels, np.memmap) else labels  # which is slow to slice
    factor = rng.uniform(*scale)
    halvings = _halvings(factor, min(labels.shape))
    height, width = (_span(*sides, factor, halvings) for sides in zip(labels.shape, size, strict=True))
    window = _choose_window(labels, height.source, width.source, rng, ignore_index, max_class_fraction)
    place = _random_window(size, height.target, width.target, rng)
    mirrored = flip and rng.random() < 0.5

    (pixels, missing), own = image.read(*window), labels[window]
    if missing is not None:
        own = np.where(missing, out_labels.dtype.type(ignore_index), own)
    _pad_around(out_image, place, np.tile(np.array(image.bands.padding, out_image.dtype), (size[1], 1)))
    _pad_around(out_labels, place, np.full(size[1], ignore_index, out_labels.dtype))
    _resize_image(image.bands.filled(pixels), out_image[place], halvings, mirrored)
    _resize_labels(own, out_labels[place], mirrored)


def _halvings(factor: float, shortest_side: int) -> int:
    """How often to average 2 x 2 blocks first. Bilinear sampling skips pixels below a factor of one half."""
    halvings = 0
    while factor * 2**halvings < 0.5 and 2 ** (halvings + 1) <= shortest_side:
        halvings += 1
    return halvings


def _span(image_side: int, crop_side: int, factor: float, halvings: int) -> _Span:
    target = min(crop_side, max(1, round(image_side * factor)))
    source = image_side if target < crop_side else min(image_side, max(1, round(crop_side / factor)))
    return _Span(source - source % 2**halvings, target)


def _random_window(
    bounds: tuple[int, ...], height: int, width: int, rng: np.random.Generator
) -> tuple[slice, slice]:
    top, left = int(rng.integers(bounds[0] - height + 1)), int(rng.integers(bounds[1] - width + 1))
    return slice(top, top + height), slice(left, left + width)


def _choose_window(
    labels: Any,
    height: int,
    width: int,
    rng: np.random.Generator,
    ignore_index: int,
    max_class_fraction: float,
) -> tuple[slice, slice]:
    if max_class_fraction >= 1 or (height, width) == labels.shape:
        return _random_window(labels.shape, height, width, rng)
    tried = []
    for _ in range(_WINDOW_TRIES):
        window = _random_window(labels.shape, height, width, rng)
        fraction = _largest_class_fraction(labels[window], ignore_index)
        if fraction <= max_class_fraction:
            return window
        tried.append((fraction, window))
    return min(tried, key=lambda attempt: attempt[0])[1]


def _largest_class_fraction(labels: np.ndarray, ignore_index: int) -> float:
    """Estimated on a coarse grid. Infinite if nothing is labelled, as any other window teaches more."""
    down, across = (max(1, side // _PROBES_PER_AXIS) for side in labels.shape)
    probes = labels[down // 2 :: down, across // 2 :: across].ravel()
    labelled = probes[probes != ignore_index]
    return np.bincount(labelled).max() / labelled.size if labelled.size else np.inf


def _pad_around(out: np.ndarray, place: tuple[slice, slice], padding_row: np.ndarray) -> None:
    # Whole rows are copied because numpy broadcasts a three-byte colour very slowly.
    rows, columns = place
    out[: rows.start] = padding_row
    out[rows.stop :] = padding_row
    out[rows, : columns.start] = padding_row[: columns.start]
    out[rows, columns.stop :] = padding_row[columns.stop :]


def _resize_image(window: np.ndarray, out: np.ndarray, halvings: int, mirrored: bool) -> None:
    for _ in range(halvings):
        window = resized(window, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    if out.dtype != np.uint8:
        out[...] = resized(window, out.shape[1::-1], interpolation=cv2.INTER_LINEAR)[
            :, :: -1 if mirrored else 1
        ]
        return
    if mirrored and window.size < out.size:  # mirror whichever is smaller
        window, mirrored = cv2.flip(window, 1), False
    cv2.resize(window, (out.shape[1], out.shape[0]), dst=out, interpolation=cv2.INTER_LINEAR)
    if mirrored:
        cv2.flip(out, 1, dst=out)


def _resize_labels(window: np.ndarray, out: np.ndarray, mirrored: bool) -> None:
    # OpenCV's nearest modes sample at pixel corners or in fixed point, and drift off the image.
    rows, columns = map(_pixels_under_centres, window.shape, out.shape)
    if mirrored:
        columns = columns[::-1]
    if len(rows) > len(window):  # picking columns is the slow part, so do it on the fewer rows
        out[...] = window.take(columns, axis=1, mode="clip")[rows]
    else:
        out[...] = window[rows].take(columns, axis=1, mode="clip")


def _pixels_under_centres(source: int, target: int) -> np.ndarray:
    return np.arange(source, 2 * source * target, 2 * source) // (2 * target)


def _check(
    image: Windows,
    labels: Any,
    size: tuple[int, int],
    scale: tuple[float, float],
    out_image: np.ndarray,
    out_labels: np.ndarray,
) -> None:
    check_scale("random_crop", scale)
    # Given an output of another shape or type, OpenCV would quietly write to a new array.
    bands = image.bands
    if image.shape[:2] != labels.shape:
        raise InputError(
            f"image has the shape {image.shape}, but labels {labels.shape}",
            source="random_crop",
            argument="image",
        )
    for name, array, shape, dtype in (
        ("out_image", out_image, (*size, bands.count), bands.dtype),
        ("out_labels", out_labels, tuple(size), np.promote_types(labels.dtype, out_labels.dtype)),
    ):
        if array.shape != shape or array.dtype != dtype:
            allowed = f"{dtype} of shape {shape}"
            problem = f"{name} is {array.dtype} of shape {array.shape}, but must be {allowed}"
            raise InputError(problem, source="random_crop", argument=name, allowed=allowed)
