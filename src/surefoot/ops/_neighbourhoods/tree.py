"""A shallow tree of bounding boxes, made by sorting on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

FAN_OUT = 32
_BITS = 21
# Each step moves the upper half of every run of bits, until two zeros follow each bit.
_SPREADS = (
    (32, 0x1F00000000FFFF),
    (16, 0x1F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)
_OUTLIERS = 1000  # One point in this many, at each end of each axis, may lie outside the curve's cube.


class Tree(NamedTuple):
    """A leaf is `FAN_OUT` points in a row, and a branch `FAN_OUT` leaves. A box is its two corners."""

    order: Tensor
    points: Tensor
    leaves: Tensor
    branches: Tensor


def build_tree(points: Tensor) -> Tree:
    order = _along_morton_curve(points)
    points = points[order]
    leaves = _enclosing(points, points)
    return Tree(order, points, leaves, _enclosing(leaves[:, :3], leaves[:, 3:]))


def _along_morton_curve(points: Tensor) -> Tensor:
    """The order sets only the speed. A few stray points must not crowd all the others into one cell."""
    sample = points[:: len(points) // 2**16 + 1].sort(dim=0).values
    strays = len(sample) // _OUTLIERS
    low, high = sample[strays], sample[-1 - strays]
    side = 2 * (high - low).max().clamp(min=1e-30)
    cells = ((points - (low + high) / 2) / side + 0.5).mul_(2**_BITS).clamp_(0, 2**_BITS - 1).long()
    for shift, keep in _SPREADS:
        cells = (cells | cells << shift) & keep
    return (cells[:, 0] | cells[:, 1] << 1 | cells[:, 2] << 2).argsort(stable=True)


def _enclosing(lows: Tensor, highs: Tensor) -> Tensor:
    lows, highs = (
        torch.cat([corners, corners[-1:].expand(-len(corners) % FAN_OUT, 3)]).view(-1, FAN_OUT, 3)
        for corners in (lows, highs)
    )
    return torch.cat([lows.amin(1), highs.amax(1)], dim=1)
