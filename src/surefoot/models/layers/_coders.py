"""Box coders, which write a box as deltas from a reference box: an anchor or a proposal."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot.ops import box_corners, convert_boxes

_MOST_LOG_SCALE, _MOST_LOG_SCALE_3D = math.log(1000 / 16), math.log(1000)
_FIRST_BIN_STARTS = -math.pi / 2
_LEAST_SIDE = 1e-3  # A flat box would have an infinite target.


class BoxCoder(Protocol):
    """Boxes and references are `(..., 5)`, and deltas `(..., size)`."""

    @property
    def size(self) -> int: ...

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor: ...

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Boxes in the range of `le90`."""


@dataclass(frozen=True)
class DeltaXYWHACoder:
    """A shift along the reference's own axes, the log of a scale for each side, and a rotation.

    Boxes, references and deltas are `(..., 5)`. Each delta is multiplied by its weight. A rectangle has no
    heading, so the rotation is the least that will do, at most 45 degrees. Decoded boxes have `w >= h` and
    `theta` in [-pi/2, pi/2).

    Example:
        >>> box, anchor = torch.tensor([60, 45, 40, 20, 0.5]), torch.tensor([50.0, 50, 40, 20, 0])
        >>> deltas = DeltaXYWHACoder().encode(box, anchor)
        >>> deltas.tolist(), torch.allclose(DeltaXYWHACoder().decode(deltas, anchor), box)
        ([0.25, -0.25, 0.0, 0.0, 0.5], True)
    """

    shift_weight: float = 1.0
    scale_weight: float = 1.0
    angle_weight: float = 1.0
    size = 5

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centre, sides, angle = boxes.split(2, dim=-1)
        origin, units, heading = references.split(2, dim=-1)
        quarters = ((angle - heading) / (math.pi / 2)).round()
        shift = _rotated(centre - origin, -heading) / units
        scale = (torch.where(quarters % 2 == 1, sides.flip(-1), sides) / units).log()
        turn = angle - heading - quarters * (math.pi / 2)
        return torch.cat([shift * self.shift_weight, scale * self.scale_weight, turn * self.angle_weight], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        shift, scale, turn = deltas.split(2, dim=-1)
        origin, units, heading = references.split(2, dim=-1)
        centre = origin + _rotated(shift / self.shift_weight * units, heading)
        return _joined(centre, _scaled(units, scale / self.scale_weight), heading + turn / self.angle_weight)


class MidpointOffsetCoder:
    """Oriented R-CNN's coder, for axis-aligned references. Boxes and references are `(..., 5)`.

    The `(..., 6)` deltas give the axis-aligned box around the rotated one, then how far the top and right
    corners lie from the middles of its edges, from -1 to 1. Decoded boxes are as `DeltaXYWHACoder`'s.

    Example:
        >>> box, anchor = torch.tensor([60, 45, 40, 20, 0.5]), torch.tensor([50.0, 50, 40, 20, 0])
        >>> deltas = MidpointOffsetCoder().encode(box, anchor)
        >>> deltas.shape, torch.allclose(MidpointOffsetCoder().decode(deltas, anchor), box)
        (torch.Size([6]), True)
    """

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


class DeltaXYZWLHRCoder:
    """SECOND's, for `(..., 7)` boxes. The yaw is learnt up to 180 degrees, and a direction bin settles it."""

    _limits = _MOST_LOG_SCALE_3D, _FIRST_BIN_STARTS  # For the kernel that does as `decode` does.

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        centres = (boxes[..., :3] - anchors[..., :3]) / _units(anchors)
        sides = (boxes[..., 3:6].clamp(min=_LEAST_SIDE) / anchors[..., 3:6]).log()
        return torch.cat([centres, sides, boxes[..., 6:] - anchors[..., 6:]], -1)

    def direction_bins(self, boxes: Tensor) -> Tensor:
        """False for boxes that head towards +x, and True for those that head away."""
        return (boxes[..., 6] - _FIRST_BIN_STARTS) % math.tau >= math.pi

    def decode(self, deltas: Tensor, anchors: Tensor, bins: Tensor) -> Tensor:
        """Boxes with a yaw in [-pi, pi)."""
        centres = anchors[..., :3] + deltas[..., :3] * _units(anchors)
        sides = anchors[..., 3:6] * deltas[..., 3:6].clamp(max=_MOST_LOG_SCALE_3D).exp()
        ahead = (anchors[..., 6:] + deltas[..., 6:] - _FIRST_BIN_STARTS) % math.pi + _FIRST_BIN_STARTS
        behind = torch.where(ahead < 0, ahead + math.pi, ahead - math.pi)
        return torch.cat([centres, sides, torch.where(bins[..., None], behind, ahead)], -1)


def axis_aligned_around(boxes: Tensor) -> Tensor:
    """The smallest axis-aligned boxes that hold these, still as five numbers."""
    sides = convert_boxes(F.pad(boxes[..., 2:], (2, 0)), "surefoot", "xyxy")[..., 2:] * 2
    return F.pad(torch.cat([boxes[..., :2], sides], -1), (0, 1))


def _rotated(vectors: Tensor, angle: Tensor) -> Tensor:
    x, y = vectors.split(1, dim=-1)
    return vectors * angle.cos() + torch.cat([-y, x], -1) * angle.sin()


def _scaled(sides: Tensor, log_scale: Tensor) -> Tensor:
    return sides * log_scale.clamp(-_MOST_LOG_SCALE, _MOST_LOG_SCALE).exp()


def _joined(centre: Tensor, sides: Tensor, angle: Tensor) -> Tensor:
    return convert_boxes(torch.cat([centre, sides, angle], -1), "surefoot", "le90")


def _units(anchors: Tensor) -> Tensor:
    diagonal = anchors[..., 3].hypot(anchors[..., 4])
    return torch.stack([diagonal, diagonal, anchors[..., 5]], -1)
