"""What the kernels of a sparse convolution are told about its sites."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from surefoot._runtime.arguments import bad_argument, check_count
from surefoot.ops._coords import Triple

TILE = 128
UNIT = (1, 1, 1)

# The number of samples, then the cells along each axis.
Grid = tuple[int, int, int, int]


class Window(NamedTuple):
    """Coarse site `c` meets fine site `c * stride + offset * dilation - padding`, for each offset.

    Offsets are numbered with x slowest and z fastest. Operators take a window as its twelve numbers.
    """

    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @classmethod
    def of(cls, size: Any, stride: Any = UNIT, padding: Any = None, dilation: Any = UNIT) -> "Window":
        """From tuples for up to three axes. Without a padding it is centred."""
        if len(size) < 3:
            size, stride, dilation = ((*each, 1, 1)[:3] for each in (size, stride, dilation))
            padding = padding and (*padding, 0, 0)[:3]
        (x, y, z), (gap_x, gap_y, gap_z) = size, dilation
        return cls(
            size,
            stride,
            padding or ((x - 1) // 2 * gap_x, (y - 1) // 2 * gap_y, (z - 1) // 2 * gap_z),
            dilation,
        )

    def flat(self) -> list[int]:
        return [*self.size, *self.stride, *self.padding, *self.dilation]


def tries(window: Sequence[int]) -> Triple:
    """How many offsets a fine site may have along each axis. Without dilation they are a stride apart."""
    x, y, z = (-(-window[axis] // (window[3 + axis] if window[9 + axis] == 1 else 1)) for axis in range(3))
    return x, y, z


def by_axis(op: str, name: str, value: int | Sequence[int], axes: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * axes
    if len(values) != axes:
        allowed = f"one number, or {axes}" if axes != 3 else "one number, or three for x, y and z"
        raise bad_argument(op, name, repr(value), allowed)
    most = 31 if name == "stride" else 15  # Kernels multiply a size by a dilation in int32.
    for each in values:
        check_count(op, name, each, least)
        if each >= 2**most:
            raise bad_argument(op, name, each, f"below 2^{most}")
    return tuple(map(int, values))


class Plan(NamedTuple):
    """Which rows each output row reads, in tiles. A tile lists only the offsets that its rows may need.

    Attributes:
        rows: `(tiles, 1 + volume, TILE)` int32. A tile's output rows, then for each listed offset the input
            row that each reads. -1 is none.
        offsets: `(tiles, 1 + volume)` int32. How many offsets a tile lists, then those, rising.
    """

    rows: Tensor
    offsets: Tensor


class Pairs(NamedTuple):
    """The same neighbours without gaps, for the weights' gradient.

    Attributes:
        rows: `(2, room)` int32: fine rows, and coarse rows.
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
