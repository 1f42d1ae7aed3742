"""What annotation tools draw on images, read once for every task: boxes, polygons and masks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from surefoot.data._io.text import MAX_COORDINATE
from surefoot.data._report import Finding
from surefoot.errors import InputError

# What a dataset holds: rotated boxes or quadrilaterals, free-form polygons or masks, only axis-aligned boxes,
# or none of those.
Kind = Literal["rotated", "polygons", "axis-aligned", "empty"]
MAX_VERTICES = 1_000_000
_STRAIGHT = 0.002  # of the perimeter: how far from an edge a vertex may be, and not be a corner


class Shape(NamedTuple):
    """
    Attributes:
        place: Where in its file it is, such as "line 3".
        kind: "polygon", "rotated", "rectangle" (axis-aligned), "rle", or another of LabelMe's shape types.
        parts: `(K, 2)` float64 vertices. A box has its four corners, and "rle" has no part.
        record: Its JSON object, or what else its reader has noted.
        outline: The four corners that the file also gives, if `parts` come from an angle.
    """

    place: str
    name: str
    kind: str
    parts: tuple[np.ndarray, ...]
    difficult: bool = False
    record: Mapping[str, Any] = {}
    outline: np.ndarray | None = None


@dataclass
class LabelFile:
    """What a file says of one image.

    Attributes:
        normalised: Whether coordinates are fractions of the image's sides, and not pixels.
        stated_size: The (height, width) that the file gives the image.
    """

    path: Path | str
    normalised: bool = False
    stated_size: tuple[int, int] | None = None
    errors: list[Finding] = field(default_factory=list)

    def fail(self, error: InputError, place: str | None = None) -> None:
        problem = f"{place}: {error.problem}" if place else error.problem
        self.errors.append(Finding("error", self.path, problem, error.hint))


@dataclass
class Drawing(LabelFile):
    """Its shapes are in the file's order."""

    shapes: list[Shape] = field(default_factory=list)


def kind_of(shapes: Iterable[Shape]) -> Kind:
    """Polygons that are all axis-aligned show no rotation, so they are not taken for rotated boxes."""
    seen = set()
    for shape in shapes:
        if shape.kind == "polygon":
            if len(shape.parts) > 1 or not is_quadrilateral(shape.parts[0]):
                return "polygons"
            seen.add("polygon" if is_axis_aligned(shape.parts[0]) else "rotated")
        elif shape.kind in ("rle", "mask", "circle"):
            return "polygons"
        else:
            seen.add(shape.kind)
    if "rotated" in seen:
        return "rotated"
    if seen & {"polygon", "line", "linestrip"}:
        return "polygons"
    return "axis-aligned" if "rectangle" in seen else "empty"


def is_quadrilateral(points: np.ndarray) -> bool:
    """Vertices that repeat, or lie on an edge, do not count."""
    curve = (points - points[0]).astype(np.float32)
    return len(points) == 4 or len(cv2.approxPolyDP(curve, _STRAIGHT * cv2.arcLength(curve, True), True)) == 4


def as_four_corners(points: np.ndarray) -> np.ndarray | None:
    """If there are four, or a fifth that closes them."""
    return points[:4] if len(points) == 4 or (len(points) == 5 and (points[0] == points[4]).all()) else None


def is_axis_aligned(points: np.ndarray) -> bool:
    """Whether they are the corners of such a box."""
    return len(set(points[:, 0].tolist())) <= 2 and len(set(points[:, 1].tolist())) <= 2


def box_corners(x: float, y: float, width: float, height: float, radians: float = 0) -> np.ndarray:
    """`(4, 2)`, around the centre (x, y). The angle is clockwise on the screen."""
    cos, sin = math.cos(radians), math.sin(radians)
    sides = ((-width, -height), (width, -height), (width, height), (-width, height))
    return np.array([(x + (a * cos - b * sin) / 2, y + (a * sin + b * cos) / 2) for a, b in sides])


def is_coordinate(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= MAX_COORDINATE


def vertices(values: Any, what: str) -> np.ndarray:
    """`(K, 2)`, from JSON's `[x, y, x, y, ...]` or `[[x, y], ...]`."""
    if isinstance(values, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in values):
        values = [value for pair in values for value in pair]
    if not (isinstance(values, list) and values and len(values) % 2 == 0 and all(map(is_coordinate, values))):
        raise InputError(f"its {what}, {str(values)[:60]}, is not a list of finite x and y")
    if len(values) > 2 * MAX_VERTICES:
        raise InputError(f"its {what} has more than the limit of {MAX_VERTICES:,} vertices")
    return np.array(values, np.float64).reshape(-1, 2)
