"""Random crops of an image with its boxes, and dividing an epoch's crops among the images.

One similarity (scale, mirror, rotation, shift) moves both, so boxes stay exact. Only the pixels under the
crop are read: the cost follows the crop's size and the scale, never the size of the image.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot.data._bands import Bands, Windows
from surefoot.data._dataset import Sample
from surefoot.data._rotated.dataset import BoxSample, extents_of, in_memory, on_nodata
from surefoot.data.transforms._basic import check_fraction, check_scale, check_size, read_sample
from surefoot.data.transforms._warping import UNIT_SQUARE, seen_window, warp_image
from surefoot.errors import InputError
from surefoot.ops import box_iou_rotated

_EMPTY_CELLS_A_CROP = 10
_LEAST_VISIBLE = 0.5
_LEAST_VISIBLE_IF_CLIPPED = 0.1


@dataclass(frozen=True)
class RandomRotatedCrop:
    """A crop of a randomly scaled and rotated `(H, W, bands)` image and its `(N, 5)` boxes.

    It shows one of the objects, and all of an image that fits. A box that it cuts is kept whole if at least
    half of what the image shows of it is in the crop, and is dropped otherwise. Kept ones have `w >= h`.
    Any image but 8-bit RGB comes back as float32, with NaN beyond its edges.

    Args:
        size: The crop's (height, width).
        scale: The range of the factor by which the image is enlarged.
        flip: Mirror half of the crops.
        rotate90: Rotate each by a random multiple of 90 degrees.
        rotate_probability: That a crop is rotated by any angle.
        heading: Each `theta` points to its object's front, and keeps doing so; `w` may be the shorter side.
            It is implied in a run with `heading=true`.

    Example:
        >>> image = np.zeros((48, 64, 3), np.uint8)
        >>> sample = surefoot.data.Sample(image, boxes=[[20, 20, 10, 6, 0.3]], labels=[0])
        >>> crop = RandomRotatedCrop((32, 32), scale=(2, 2))(sample, np.random.default_rng(0))
        >>> crop.image.shape, crop.boxes[:, 2:4].round().tolist()
        ((32, 32, 3), [[20.0, 12.0]])
    """

    size: tuple[int, int]
    _: KW_ONLY
    scale: tuple[float, float] = (1.0, 1.0)
    flip: bool = True
    rotate90: bool = False
    rotate_probability: float = 0.0
    heading: bool = False

    def __post_init__(self) -> None:
        check_size("RandomRotatedCrop", self.size)
        check_scale("RandomRotatedCrop", self.scale)
        check_fraction("RandomRotatedCrop", "rotate_probability", self.rotate_probability)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        sample = read_sample(sample, "RandomRotatedCrop", "image", "boxes", "labels")
        heading = self.heading or sample._heading
        whole = in_memory(sample, sample.name or "RandomRotatedCrop", heading=heading)
        bands = Bands.of(image := whole.image)
        every, out = np.arange(len(whole.labels)), np.empty((*self.size, bands.count), bands.dtype)
        options = {name: value for name, value in vars(self).items() if name not in ("size", "heading")}
        boxes, rows = random_crop(image, Site(whole._with(labels=every), every), rng, **options, out=out)
        return sample.replace(
            image=out, boxes=boxes, labels=whole.labels[rows], difficult=whole.difficult[rows]
        )


class Site(NamedTuple):
    """A crop here shows one of the objects whose rows are `members`. With none, it falls anywhere."""

    sample: BoxSample
    members: np.ndarray


def plan_sites(samples: Sequence[BoxSample], window: tuple[float, float]) -> list[Site]:
    """Divide each image into cells no larger than `window` (height, width).

    A cell that holds the centre of an object gets a crop, as a tile would. Ten empty cells get one between
    them, and every image gets at least one.
    """
    sites = []
    for sample in samples:
        size = np.array(sample.size)
        grid = np.ceil(size / window).astype(np.int64)
        row, column = np.clip(sample.polygons.mean(1)[:, ::-1] / size * grid, 0, grid - 1).astype(np.int64).T
        cells = row * grid[1] + column
        order = np.argsort(cells, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(cells[order])) + 1) if len(order) else []
        empty = (math.prod(grid.tolist()) - len(groups) + _EMPTY_CELLS_A_CROP // 2) // _EMPTY_CELLS_A_CROP
        sites += [Site(sample, members) for members in groups]
        sites += [Site(sample, order[:0])] * max(empty, not groups)
    return sites


def random_crop(
    image: np.ndarray | Windows,
    site: Site,
    rng: np.random.Generator,
    *,
    scale: tuple[float, float],
    flip: bool,
    rotate90: bool,
    rotate_probability: float,
    out: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Write a random view of `image` (HWC) into `out`, and return the boxes and labels in it.

    The view shows one of the site's objects. `RandomRotatedCrop` describes the rest.
    """
    image = image if isinstance(image, Windows) else Windows.of(image, Bands.of(image))
    _check(scale, out, image.bands)
    sample, sides = site.sample, np.array(out.shape[1::-1])
    linear = _random_linear(rng, scale, flip, rotate90, rotate_probability)
    outline = UNIT_SQUARE * sample.size[::-1] @ linear.T
    focus = sample.polygons[rng.choice(site.members)] @ linear.T if len(site.members) else None
    shift = -_random_origin(rng, sides, outline, focus)
    missing, corner = _warp(image, linear, shift, out)

    boxes, kept = moved_boxes(sample, linear, shift, sides)
    if missing is not None:
        kept[kept] = ~on_nodata(sample.polygons[kept] - corner, missing)
    return boxes[kept].astype(np.float32), sample.labels[kept]


def moved_boxes(
    sample: BoxSample, linear: np.ndarray, shift: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Its boxes under a similarity, and which a view of these (width, height) `sides` keeps.

    A rotated box is kept whole. An axis-aligned one is clipped, and is exact only under quarter turns.
    """
    if sample._box_width == 4:
        whole = extents_of(np.clip(sample.polygons, 0, sample.size[::-1]) @ linear.T + shift)
        boxes = whole.clip(0, np.tile(sides, 2))
        in_crop, in_image = ((each[:, 2:] - each[:, :2]).prod(1) for each in (boxes, whole))
        return boxes, (in_crop > 0) & (in_crop >= _LEAST_VISIBLE_IF_CLIPPED * in_image)
    boxes = _move(sample.boxes, linear, shift, math.tau if sample._heading else math.pi)
    frames = np.vstack([_frame(sides), _move(_frame(sample.size[::-1]), linear, shift)])
    in_crop, in_image = (
        box_iou_rotated(torch.from_numpy(boxes), torch.from_numpy(frames), mode="iof").numpy().T
    )
    return boxes, (in_crop > 0) & (in_crop >= _LEAST_VISIBLE * in_image)


def _random_linear(
    rng: np.random.Generator,
    scale: tuple[float, float],
    flip: bool,
    rotate90: bool,
    rotate_probability: float,
) -> np.ndarray:
    factor = rng.uniform(*scale)
    mirror = -1 if flip and rng.random() < 0.5 else 1
    cos, sin = ((1.0, 0.0), (0.0, 1.0), (-1.0, 0.0), (0.0, -1.0))[rng.integers(4) if rotate90 else 0]
    if rng.random() < rotate_probability:
        angle = rng.uniform(-math.pi, math.pi)
        cos, sin = math.cos(angle), math.sin(angle)
    return factor * np.array([[cos * mirror, -sin], [sin * mirror, cos]])


def _random_origin(
    rng: np.random.Generator, sides: np.ndarray, outline: np.ndarray, focus: np.ndarray | None
) -> np.ndarray:
    """The crop's top left corner. It is in whole pixels, so that a crop at scale 1 is not blurred."""
    low, high = np.sort([outline.min(0), outline.max(0) - sides], axis=0)
    if focus is not None:
        centre, reach = (focus.max(0) + focus.min(0)) / 2, np.minimum(np.ptp(focus, axis=0), sides) / 2
        low, high = np.clip([centre + reach - sides, centre - reach], low, high)
    return np.round(rng.uniform(low, np.maximum(low, high)))


def _warp(image: Windows, linear: np.ndarray, shift: np.ndarray, out: np.ndarray) -> tuple[Any, np.ndarray]:
    """Returns which of the pixels that it read are missing, if any are, and the (x, y) of the first."""
    window, start = seen_window(image.shape, linear, shift, out.shape)
    if not (region := image[window]).size:
        out[...] = image.bands.padding
        return None, start
    warp_image(image.bands.filled(region), linear, shift + linear @ start, image.bands.padding, out)
    return image.bands.missing(region), start


def _move(boxes: np.ndarray, linear: np.ndarray, shift: np.ndarray, period: float = math.pi) -> np.ndarray:
    """In float64, with angles in a `period` around zero. A whole turn keeps a heading, in a mirror too."""
    boxes = boxes.astype(np.float64)
    x, y = linear @ np.stack([np.cos(boxes[:, 4]), np.sin(boxes[:, 4])])
    angles = (np.arctan2(y, x) + period / 2) % period - period / 2
    return np.column_stack(
        [boxes[:, :2] @ linear.T + shift, boxes[:, 2:4] * math.hypot(*linear[:, 0]), angles]
    )


def _frame(sides: np.ndarray | tuple[int, int]) -> np.ndarray:
    width, height = sides
    return np.array([[width / 2, height / 2, width, height, 0]])


def _check(scale: tuple[float, float], out: np.ndarray, bands: Bands) -> None:
    check_scale("random_crop", scale)
    # Given any other output, OpenCV would quietly write to a new array.
    if out.dtype != bands.dtype or out.shape[2:] != (bands.count,):
        allowed = f"{bands.dtype} of shape (H, W, {bands.count})"
        problem = f"out is {out.dtype} of shape {out.shape}, but must be {allowed}"
        raise InputError(problem, source="random_crop", argument="out")
