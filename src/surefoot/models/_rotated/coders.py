"""How a network writes a box: as deltas from a reference box, which is an anchor or a proposal."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot.ops import box_corners, convert_boxes

_MOST_LOG_SCALE = math.log(1000 / 16)


class Coder(Protocol):
    """Boxes and references are `(..., 5)`, and deltas `(..., size)`."""

    @property
    def size(self) -> int: ...

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor: ...

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Boxes in the range of `le90`."""


@dataclass(frozen=True)
class TurnCoder:
    """A shift along the reference's own axes, the log of a scale for each side, and a turn.

    A rectangle has no heading, so the turn is the least that will do, at most an eighth of a circle.
    """

    shift_weight: float = 1.0
    scale_weight: float = 1.0
    turn_weight: float = 1.0
    size = 5

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centre, sides, angle = boxes.split(2, dim=-1)
        origin, units, heading = references.split(2, dim=-1)
        quarters = ((angle - heading) / (math.pi / 2)).round()
        shift = _turned(centre - origin, -heading) / units
        scale = (torch.where(quarters % 2 == 1, sides.flip(-1), sides) / units).log()
        turn = angle - heading - quarters * (math.pi / 2)
        return torch.cat([shift * self.shift_weight, scale * self.scale_weight, turn * self.turn_weight], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        shift, scale, turn = deltas.split(2, dim=-1)
        origin, units, heading = references.split(2, dim=-1)
        centre = origin + _turned(shift / self.shift_weight * units, heading)
        return _joined(centre, _scaled(units, scale / self.scale_weight), heading + turn / self.turn_weight)


class MidpointCoder:
    """Oriented R-CNN's, for upright references: the upright box around the rotated one, then how far the
    top and right corners lie from the middles of its edges, from -1 to 1."""

    size = 6

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        origin, units, _ = references.split(2, dim=-1)
        # At an angle in (0, 90], the first corner is the top one and the second is the right one.
        centre, sides, degrees = convert_boxes(boxes, "surefoot", "opencv-4.5.1").split(2, dim=-1)
        corners = box_corners(F.pad(torch.cat([sides, degrees.deg2rad()], -1), (2, 0)))
        top_x, top_y, right_x, right_y = corners[..., :2, :].flatten(-2).unbind(-1)
        reach, offsets = torch.stack([right_x, -top_y], -1), torch.stack([top_x, right_y], -1)
        return torch.cat([(centre - origin) / units, (2 * reach / units).log(), offsets / reach], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        shift, scale, offsets = deltas.split(2, dim=-1)
        origin, units, _ = references.split(2, dim=-1)
        reach = _scaled(units, scale) / 2
        slid = offsets.clamp(-1, 1) * reach
        # The corners span a parallelogram. Stretching its shorter diagonal makes that a rectangle.
        x, y = torch.stack([slid[..., 0], reach[..., 0]]), torch.stack([-reach[..., 1], slid[..., 1]])
        diagonal = 2 * torch.hypot(x, y).amax(0)
        top, right = torch.atan2(y, x)
        half_gap = (right - top) / 2
        sides = diagonal[..., None] * torch.stack([half_gap.sin(), half_gap.cos()], -1).abs()
        return _joined(origin + shift * units, sides, (top + half_gap + math.pi / 2)[..., None])


def upright_around(boxes: Tensor) -> Tensor:
    """The smallest upright boxes that hold these, still as five numbers."""
    sides = convert_boxes(F.pad(boxes[..., 2:], (2, 0)), "surefoot", "xyxy")[..., 2:] * 2
    return F.pad(torch.cat([boxes[..., :2], sides], -1), (0, 1))


def _turned(vectors: Tensor, angle: Tensor) -> Tensor:
    x, y = vectors.split(1, dim=-1)
    return vectors * angle.cos() + torch.cat([-y, x], -1) * angle.sin()


def _scaled(sides: Tensor, log_scale: Tensor) -> Tensor:
    return sides * log_scale.clamp(-_MOST_LOG_SCALE, _MOST_LOG_SCALE).exp()


def _joined(centre: Tensor, sides: Tensor, angle: Tensor) -> Tensor:
    return convert_boxes(torch.cat([centre, sides, angle], -1), "surefoot", "le90")
