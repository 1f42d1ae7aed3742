"""Other libraries' conventions for 2D boxes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot._runtime.arguments import bad_argument
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._box_formats.arguments import check_last_axis


class Convention(NamedTuple):
    """How `(cx, cy, w, h, angle)` is written.

    With a range of angles, a rectangle has one form only: over a half turn `w` is the longer side, and over a
    quarter turn it is whichever side points that way.
    """

    half_turn: float  # The angle that Surefoot writes as +pi.
    angles: tuple[float, float] | None = None  # The end that is included, then the end that is not.


_UPRIGHT = "xyxy"
_CONVENTIONS = {
    "surefoot": Convention(math.pi),
    "oc": Convention(math.pi, (-math.pi / 2, 0)),
    "le90": Convention(math.pi, (-math.pi / 2, math.pi / 2)),
    "le135": Convention(math.pi, (-math.pi / 4, 3 * math.pi / 4)),
    "detectron2": Convention(-180),
    "torchvision": Convention(-180),
    "opencv": Convention(180, (-90, 0)),
    "opencv-4.5.1": Convention(180, (90, 0)),
    _UPRIGHT: Convention(math.pi),
}


def convert_boxes(boxes: Tensor, source: str, target: str) -> Tensor:
    """Write `(..., 5)` boxes, or `(..., 4)` axis-aligned ones, in another convention.

    The source's angles may lie anywhere; the result's lie in the target's range, if it has one.

    Args:
        boxes: `(cx, cy, w, h, angle)`, or `(x1, y1, x2, y2)` for `"xyxy"`.
        source: `"surefoot"`; mmrotate's `"oc"`, `"le90"` or `"le135"`; `"detectron2"`; `"torchvision"` (its
            `cxcywhr`); `"opencv"`, in [-90, 0); `"opencv-4.5.1"`, in (0, 90]; or `"xyxy"`.
        target: One of the same. `"xyxy"` gives the smallest axis-aligned box around a rotated one.

    Example:
        >>> ops.convert_boxes(torch.tensor([[0.0, 0, 4, 2]]), "xyxy", "surefoot")
        tensor([[2., 1., 4., 2., 0.]])
        >>> ops.convert_boxes(torch.tensor([[2.0, 1, 4, 2, 90]]), "detectron2", "surefoot")
        tensor([[ 2.0000,  1.0000,  4.0000,  2.0000, -1.5708]])
    """
    for argument, name in (("source", source), ("target", target)):
        if not isinstance(name, str) or name not in _CONVENTIONS:
            raise bad_argument("convert_boxes", argument, repr(name), f"one of {', '.join(_CONVENTIONS)}")
    columns = 4 if source == _UPRIGHT else 5
    check_last_axis("convert_boxes", "boxes", boxes, (columns,), f"(..., {columns}) for {source}")
    if source == target == _UPRIGHT:
        return boxes.clone()

    wide = boxes.to(arithmetic_dtype(boxes))
    if source == _UPRIGHT:
        low, high = wide.split(2, dim=-1)
        centre, sides, angle = (low + high) / 2, high - low, torch.zeros_like(wide[..., :1])
    else:
        centre, sides, angle = wide.split(2, dim=-1)
    angle = angle * (_CONVENTIONS[target].half_turn / _CONVENTIONS[source].half_turn)
    if target == _UPRIGHT:
        reach = (sides * angle.cos().abs() + sides.flip(-1) * angle.sin().abs()) / 2
        return torch.cat([centre - reach, centre + reach], dim=-1).to(boxes.dtype)
    return join_box(centre, sides, angle, target, boxes.dtype)


def join_box(centre: Tensor, sides: Tensor, angle: Tensor, convention: str, dtype: torch.dtype) -> Tensor:
    """One tensor of boxes in the convention's range. `angle` is already in its unit."""
    half_turn, angles = _CONVENTIONS[convention]
    if angles is not None:
        included, excluded = angles
        period = excluded - included
        if math.isclose(period, half_turn):
            swapped = sides[..., :1] < sides[..., 1:]
            angle = torch.where(swapped, angle + half_turn / 2, angle)
            turns = ((angle.detach() - included) / period).floor()
        else:
            turns = ((angle.detach() - included) / period).floor()
            swapped = turns % 2 == 1
        sides = torch.where(swapped, sides.flip(-1), sides)
        angle = _held_in_range(angle - turns * period, included, excluded, dtype)
    return torch.cat([centre, sides, angle], dim=-1).to(dtype)


def _held_in_range(angle: Tensor, included: float, excluded: float, dtype: torch.dtype) -> Tensor:
    """Undo any rounding past either end, without cutting the gradient there."""
    precision = torch.finfo(dtype)
    step = max(abs(excluded) * precision.eps, precision.tiny)
    low, high = (included, excluded - step) if included < excluded else (excluded + step, included)
    return angle.detach().clamp(low, high) + (angle - angle.detach())
