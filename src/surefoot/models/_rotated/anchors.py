"""The anchors of an image, made on the device in each step, so that no size needs a cache or a copy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot.models._rotated.pyramid import STRIDES

_HEIGHTS_TO_WIDTHS = (0.5, 1.0, 2.0)


def anchor_shapes(size: float, angles: Sequence[float]) -> Tensor:
    """`(A, 3)` rows of `(w, h, theta)` for a cell of the finest level. Each level doubles the sides."""
    roots = [math.sqrt(ratio) for ratio in _HEIGHTS_TO_WIDTHS]
    return torch.tensor([[size / root, size * root, angle] for root in roots for angle in angles])


class Cells(NamedTuple):
    """The cells of all levels, finest level first and row by row.

    Attributes:
        level: Each cell's level.
        place: Its `(column, row)`.
        extent: How many `(columns, rows)` its level has.
        stride: Its level's stride, with a last axis of 1.
    """

    level: Tensor
    place: Tensor
    extent: Tensor
    stride: Tensor

    @classmethod
    def of(cls, levels: Sequence[Tensor]) -> "Cells":
        (height, width), device = levels[0].shape[2:], levels[0].device
        shrink = 2 ** torch.arange(len(levels), device=device)
        extents = torch.stack([width + shrink - 1, height + shrink - 1], -1) // shrink[:, None]
        counts = extents[:, 0] * extents[:, 1]
        ends = counts.cumsum(0)
        index = torch.arange(sum(maps.shape[2] * maps.shape[3] for maps in levels), device=device)
        level = (index[:, None] >= ends).sum(-1)
        rank, extent = index - (ends - counts)[level], extents[level]
        place = torch.stack([rank % extent[:, 0], rank // extent[:, 0]], -1)
        return cls(level, place, extent, (STRIDES[0] * shrink)[level, None].float())

    def at(self, index: Tensor) -> "Cells":
        return Cells(*(field[index] for field in self))

    def anchors(self, shapes: Tensor) -> Tensor:
        """`(cells * A, 5)`. They sit on a cell's first pixel, where strided convolutions centre it."""
        scale = F.pad((self.stride / STRIDES[0]).expand(-1, 2), (0, 1), value=1.0)
        centres = (self.place * self.stride)[:, None].expand(-1, len(shapes), -1)
        return torch.cat([centres, shapes.float() * scale[:, None]], -1).flatten(0, 1)
