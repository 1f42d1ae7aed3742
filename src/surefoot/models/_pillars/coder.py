"""Boxes as offsets from anchors. The yaw is learnt up to a half turn, and a direction bin picks the half."""

import math

import torch
from torch import Tensor

_FIRST_BIN_STARTS = -math.pi / 2
_LEAST_SIDE = 1e-3  # A flat box would have an infinite target.
_MOST_GROWTH = math.log(1000)


def encode(anchors: Tensor, boxes: Tensor) -> Tensor:
    centres = (boxes[..., :3] - anchors[..., :3]) / _units(anchors)
    sides = (boxes[..., 3:6].clamp(min=_LEAST_SIDE) / anchors[..., 3:6]).log()
    return torch.cat([centres, sides, boxes[..., 6:] - anchors[..., 6:]], -1)


def direction_bins(boxes: Tensor) -> Tensor:
    """False for boxes that head towards +x, and True for those that head away."""
    return (boxes[..., 6] - _FIRST_BIN_STARTS) % math.tau >= math.pi


def decode(anchors: Tensor, deltas: Tensor, bins: Tensor) -> Tensor:
    """Boxes with a yaw in [-pi, pi)."""
    centres = anchors[..., :3] + deltas[..., :3] * _units(anchors)
    sides = anchors[..., 3:6] * deltas[..., 3:6].clamp(max=_MOST_GROWTH).exp()
    ahead = (anchors[..., 6:] + deltas[..., 6:] - _FIRST_BIN_STARTS) % math.pi + _FIRST_BIN_STARTS
    behind = torch.where(ahead < 0, ahead + math.pi, ahead - math.pi)
    return torch.cat([centres, sides, torch.where(bins[..., None], behind, ahead)], -1)


def _units(anchors: Tensor) -> Tensor:
    diagonal = anchors[..., 3].hypot(anchors[..., 4])
    return torch.stack([diagonal, diagonal, anchors[..., 5]], -1)
