"""`Axis` inside Triton kernels, where it travels as a tuple of its five int64 fields."""

import triton
import triton.language as tl


@triton.jit
def cell_of(pixel: tl.tensor, axis: tl.tuple) -> tl.tensor:
    _source, _output, step, offset, unit = axis
    return (step * pixel + offset + unit) // unit - 1  # Shifted, since `//` rounds toward zero.


@triton.jit
def cell_start(cell: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """The first output pixel in `cell` or after it."""
    _source, output, step, offset, unit = axis
    return tl.minimum((tl.maximum(cell * unit - offset, 0) + step - 1) // step, output)


@triton.jit
def share_after(pixel: tl.tensor, cell: tl.tensor, axis: tl.tuple, real: tl.constexpr) -> tl.tensor:
    """How much of `pixel` comes from the source pixel after `cell`. Border cells have only one neighbour."""
    source, _output, step, offset, unit = axis
    share = (step * pixel + offset - cell * unit).to(real) / unit.to(real)
    return tl.where(cell < 0, 1.0, tl.where(cell >= source - 1, 0.0, share))


@triton.jit
def neighbours(cell: tl.tensor, axis: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The source pixels before and after `cell`, always in bounds."""
    last = axis[0] - 1
    return tl.minimum(tl.maximum(cell, 0), last), tl.minimum(cell + 1, last)


@triton.jit
def lerp(before: tl.tensor, after: tl.tensor, share: tl.tensor) -> tl.tensor:
    return before + share * (after - before)
