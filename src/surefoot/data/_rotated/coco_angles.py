"""Holding COCO's five-number boxes against their outlines, since tools disagree on what the numbers mean."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._check import object_problems
from surefoot.data._report import Finding
from surefoot.data._rotated.doubts import mirrored_angles
from surefoot.data._shapes import (
    Drawing,
    Shape,
    as_four_corners,
    box_corners,
    is_axis_aligned,
    is_quadrilateral,
)
from surefoot.data._shapes.coco import BOX_FORM, has_five_numbers, stated_box
from surefoot.data._shapes.listing import LabelledImages
from surefoot.errors import InputError

_NEGATE = "They are read as degrees anticlockwise. Negate them, or give the corners as 'segmentation'."
_ANGLES_JUDGED = 5
_BOXES_JUDGED = 500
_SLACK_PIXELS, _SLACK_FRACTION = 1.5, 0.1  # the second, of the shorter side


class _Convention(NamedTuple):
    origin: str
    unit: str
    direction: str
    axis: str = ""

    def box(self, numbers: Sequence[float]) -> tuple[float, float, float, float, float]:
        x, y, width, height, angle = numbers
        angle = math.radians(angle) if self.unit == "degrees" else angle
        if self.origin != "centre x, centre y":
            x, y = x + width / 2, y + height / 2
        angle = angle if self.direction == "clockwise" else -angle
        return x, y, width, height, angle + math.pi / 2 * bool(self.axis)

    def __str__(self) -> str:
        return f"[{self.origin}, width, height, {self.unit} {self.direction}{self.axis}]"


# The first is detectron2's.
_CONVENTIONS = [
    _Convention(origin, unit, direction, axis)
    for axis, origin, unit, direction in product(
        ["", " from the vertical"],
        ["centre x, centre y", "left, top"],
        ["degrees", "radians"],
        ["anticlockwise", "clockwise"],
    )
]


def settle_angles(listing: LabelledImages) -> None:
    """Replace each shape that has five numbers by the box that they mean."""
    files: dict[Path | str, list[tuple[Drawing, int]]] = defaultdict(list)
    for _, _, drawing in listing.entries():
        for row, shape in enumerate(drawing.shapes):
            if has_five_numbers(shape.record):
                try:
                    stated_box(shape.record)
                    files[drawing.path].append((drawing, row))
                except InputError as error:
                    drawing.fail(error, shape.place)
    for path, places in files.items():
        shapes, findings = _settled(stated := [drawing.shapes[row] for drawing, row in places], path)
        listing.findings += findings
        for (drawing, row), shape in zip(places, shapes, strict=True):
            drawing.shapes[row] = shape
        is_stated = any(_shows_angle(one) or "bbox_mode" in one.record for one in stated)
        if not (findings or is_stated):
            entries = [one for one in listing.entries() if one.annotations.path == path]
            listing.findings += mirrored_angles(entries, "the angles were clockwise", _NEGATE)


def _settled(shapes: list[Shape], path: Path | str) -> tuple[list[Shape], list[Finding]]:
    outlined = [shape for shape in shapes if _shows_angle(shape)]
    judged, usual = outlined[:: len(outlined) // _BOXES_JUDGED + 1], _CONVENTIONS[0]
    misfits = {one: np.array([_misfit(shape, one) for shape in judged]) for one in _CONVENTIONS}
    best = min(_CONVENTIONS, key=lambda one: np.minimum(misfits[one], 2).sum().round(3))
    # Small angles fit either way, so another must fit most boxes, and clearly better.
    if not (
        judged and np.median(misfits[best]) <= 1 and misfits[usual].mean() > 2 * misfits[best].mean() + 0.2
    ):
        best = usual
    findings, angles = [], [abs(shape.record["bbox"][4]) for shape in shapes if shape.record["bbox"][4]]
    if best != usual:
        problem = f"its bboxes match their 'segmentation' only as {best}, so they are read that way"
        findings.append(Finding("warning", path, problem, f"Without one, they would be read as {usual}."))
    elif not judged and len(angles) >= _ANGLES_JUDGED and max(angles) <= 2 * math.pi:
        problem = "every angle is tiny, as if in radians, but they are read as degrees"
        findings.append(Finding("warning", path, problem, BOX_FORM))
    apart = np.array([_shows_angle(shape) and _misfit(shape, best) > 1 for shape in shapes])
    is_exact = [differs and _has_corners(shape) for shape, differs in zip(shapes, apart, strict=True)]

    def describe(row: int) -> str:
        used = "segmentation" if is_exact[row] else "bbox"
        return f"{shapes[row].place}: its bbox and its segmentation disagree, and the {used} is used"

    findings += [Finding("warning", path, problem, BOX_FORM) for problem in object_problems(apart, describe)]

    def as_box(shape: Shape) -> Shape:
        """Beside real outlines, an angle has often been brought into half a turn, and has lost the front."""
        has_outline = outlined and shape.kind == "polygon" and len(shape.parts) == 1
        outline = as_four_corners(shape.parts[0]) if has_outline and _misfit(shape, best) <= 1 else None
        corners = box_corners(*best.box(shape.record["bbox"]))
        return shape._replace(kind="rotated", parts=(corners,), outline=outline)

    return [
        shape if exact else as_box(shape) for shape, exact in zip(shapes, is_exact, strict=True)
    ], findings


def _shows_angle(shape: Shape) -> bool:
    """Converters often write the corners of the axis-aligned box around the object."""
    return shape.kind == "polygon" and len(shape.parts[0]) > 2 and not all(map(is_axis_aligned, shape.parts))


def _has_corners(shape: Shape) -> bool:
    return len(shape.parts) == 1 and is_quadrilateral(shape.parts[0])


def _misfit(shape: Shape, convention: _Convention) -> float:
    """How far a side of the box is from touching the outline. Up to 1 is rounding, or a loose hand."""
    x, y, width, height, angle = convention.box(shape.record["bbox"])
    cos, sin = math.cos(angle), math.sin(angle)
    points, halves = (
        (np.concatenate(shape.parts) - (x, y)) @ [[cos, -sin], [sin, cos]],
        (width / 2, height / 2),
    )
    gap = max(np.abs(points.max(0) - halves).max(), np.abs(points.min(0) + halves).max())
    return float(gap / (_SLACK_PIXELS + _SLACK_FRACTION * min(width, height)))
