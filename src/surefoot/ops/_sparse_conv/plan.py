"""What the kernels of a sparse convolution are told about its sites."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

TILE = 128

# The way of a plan. Among the same sites, a row is its neighbour's neighbour, which halves the lookups.
TO_COARSE, TO_FINE, MUTUAL = range(3)


class Plan(NamedTuple):
    """Which rows each output row reads, in tiles. A tile lists only the offsets that its rows may need.

    Attributes:
        rows: `(tiles, 1 + volume, TILE)` int32. A tile's output rows, then for each listed offset the input
            row that each reads. -1 is none.
        offsets: `(tiles, 1 + volume)` int32. How many offsets a tile lists, then those, rising.
        counts: `(volume, tiles)` int32. How many of a tile's rows have a neighbour at each offset.
    """

    rows: Tensor
    offsets: Tensor
    counts: Tensor


class Pairs(NamedTuple):
    """The same neighbours without gaps, for the weights' gradient.

    Attributes:
        rows: `(2, room)` int32: input rows, and output rows.
        starts: `(volume + 1,)` int64. Where each offset's pairs start, and where the last end.
    """

    rows: Tensor
    starts: Tensor


class Epilogue(NamedTuple):
    """What may follow a convolution in its own kernel: a norm with fixed statistics, a residual and ReLU.

    Attributes:
        norm: Its `(out,)` weight, bias, mean and variance.
        residual: `(M, out)`.
    """

    norm: Sequence[Tensor]
    eps: float
    residual: Tensor | None
