"""Masks that are drawn from shapes when they are needed, pixel for pixel as each format's own tool does."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw

from surefoot.data._io.images import RawMask
from surefoot.data._shapes import Shape
from surefoot.data._shapes.pixels import run_lengths, small_mask
from surefoot.errors import InputError

MAX_OUTLINE = 4_000_000  # pixels; pycocotools keeps five points for each
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # labelme's
_RESIZED = "Its shapes would not fit. Was the image resized, or does it have an EXIF rotation?"


class Region(NamedTuple):
    """A shape, whose `record` keeps only its pixels, and the value that it has in the mask."""

    shape: Shape
    value: int


Rasteriser = Callable[[np.ndarray, Sequence[Region]], np.ndarray]


@dataclass(frozen=True, eq=False)
class DrawnMask:
    """One image's regions, from the file at `path`.

    Attributes:
        rasterise: Is given the background, and may draw on it.
        background: Its value, of the mask's type.
        stated_size: The (height, width) that the file gives the image.
    """

    path: Path
    regions: tuple[Region, ...]
    rasterise: Rasteriser
    background: np.unsignedinteger[Any]
    stated_size: tuple[int, int] | None

    @cached_property
    def digest(self) -> str:
        """Of all that decides its pixels. Caches need it, since one file may serve every image."""
        digest = hashlib.sha256(repr((self.rasterise.__name__, self.background, self.stated_size)).encode())
        for shape, value in self.regions:
            digest.update(ascii((value, shape.kind, shape.record, list(map(len, shape.parts)))).encode())
            digest.update(b"".join(part.tobytes() for part in shape.parts))
        return digest.hexdigest()[:32]

    def draw(self, size: Sequence[int], image: str) -> RawMask:
        """At the (height, width) of the image that has this name."""
        height, width = size
        if (stated := self.stated_size or (height, width)) != (height, width):
            problem = f"says that {image} is {stated[1]}x{stated[0]}, but it is {width}x{height}"
            raise InputError(problem, source=self.path, hint=_RESIZED)
        try:
            return RawMask(self.rasterise(np.full((height, width), self.background), self.regions))
        except InputError as error:
            error.source = str(self.path)
            raise

    def overhanging(self, size: Sequence[int]) -> Shape | None:
        """The first shape that reaches past an edge by a quarter of the image's side."""
        sides = np.array(size[::-1])

        def overhangs(parts: Sequence[np.ndarray]) -> bool:
            return bool(parts) and bool((np.abs(np.concatenate(parts) - sides / 2) > 0.75 * sides).any())

        if not overhangs([part for shape, _ in self.regions for part in shape.parts]):
            return None
        return next(shape for shape, _ in self.regions if overhangs(shape.parts))


def as_blank(mask: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
    return mask


def as_pycocotools(mask: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
    """Later objects cover earlier ones, but one that larger ones would mostly hide stays on top."""
    if not regions:
        return mask
    # The columns are cut wherever a run ends. Each piece has one owner, and pieces are far fewer than pixels.
    ends = [_coco_runs(shape, mask.shape).cumsum() for shape, _ in regions]
    cuts = np.unique(np.concatenate([[0], *ends]))
    lengths = np.diff(cuts)
    covered = [np.empty(0, np.int64), *(_filled(np.diff(cuts.searchsorted(one), prepend=0)) for one in ends)]
    areas = np.array([lengths[pieces].sum() for pieces in covered])
    owners = np.zeros(len(lengths), np.int64)
    for owner, pieces in enumerate(covered):
        owners[pieces] = owner
    for owner in np.argsort(-areas, kind="stable"):
        hidden = covered[owner][areas[owners[covered[owner]]] > areas[owner]]
        if 2 * lengths[hidden].sum() > areas[owner]:
            owners[hidden] = owner
    values = np.array([mask[0, 0], *(value for _, value in regions)], mask.dtype)
    return cv2.transpose(values[owners].repeat(lengths).reshape(mask.shape[::-1]))


def _coco_runs(shape: Shape, size: tuple[int, ...]) -> np.ndarray:
    from pycocotools import mask as coco

    with _at(shape):
        if shape.kind == "rle":
            counts, own = run_lengths(shape.record["segmentation"])
            if own != size:
                problem = f"its mask is {own[1]}x{own[0]}, but its image is {size[1]}x{size[0]}"
                raise InputError(problem, hint=_RESIZED)
            return counts
        if sum(np.abs(part - np.roll(part, 1, axis=0)).max(1).sum() for part in shape.parts) > MAX_OUTLINE:
            raise InputError(f"its outline is longer than the limit of {MAX_OUTLINE:,} pixels")
        rle = coco.merge(coco.frPyObjects([part.ravel().tolist() for part in shape.parts], *size))
        return run_lengths({"size": list(size), "counts": rle["counts"].decode()})[0]


def _filled(counts: np.ndarray) -> np.ndarray:
    """The places in every second run."""
    lengths = counts[1::2]
    return np.arange(lengths.sum()) + np.repeat(counts[::2].cumsum()[: len(lengths)], lengths)


def as_labelme(mask: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
    """Later shapes cover earlier ones."""
    picture = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.int32)).copy()
    pen = ImageDraw.Draw(picture)
    for shape, value in regions:
        points = [(x, y) for x, y in shape.parts[0].tolist()]
        x, y = points[0]
        if shape.kind in ("circle", "point"):
            radius = math.dist(*points) if shape.kind == "circle" else _POINT_RADIUS
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), value, value)
        elif shape.kind == "rectangle":
            pen.rectangle((*shape.parts[0].min(0).tolist(), *shape.parts[0].max(0).tolist()), value, value)
        elif shape.kind in ("line", "linestrip"):
            pen.line(points, value, _LINE_WIDTH)
        elif shape.kind == "mask":
            with _at(shape):
                pen.bitmap((int(x), int(y)), Image.fromarray(small_mask(shape)), value)
        else:
            pen.polygon(points, value, value)
    return np.asarray(picture).astype(mask.dtype)


def as_ultralytics(mask: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
    """Smaller objects cover larger ones. Vertices are scaled in float32, and then cut to whole pixels."""
    sides = np.array(mask.shape[::-1])
    outlines = [
        (shape.parts[0].astype(np.float32) * sides.astype(np.float32)).astype(np.int32)
        for shape, _ in regions
    ]

    def area(outline: np.ndarray) -> int:
        low, high = outline.min(0).clip(0, sides - 1), outline.max(0).clip(0, sides - 1)
        window = np.zeros((high - low + 1)[::-1], np.uint8)
        return int(np.count_nonzero(cv2.fillPoly(window, [(outline - low).astype(np.int32)], [1])))

    for outline, (_, value) in sorted(zip(outlines, regions, strict=True), key=lambda one: -area(one[0])):
        cv2.fillPoly(mask, [outline], [value])
    return mask


@contextmanager
def _at(shape: Shape) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{shape.place}: {error.problem}", hint=error.hint) from None
