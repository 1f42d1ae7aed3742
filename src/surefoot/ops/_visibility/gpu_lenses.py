"""The three lenses in float64 Triton."""

import math

import triton
import triton.language as tl

from surefoot.ops._visibility import arguments

_PI = tl.constexpr(math.pi)
_FISHEYE = tl.constexpr(arguments.FISHEYE)


@triton.jit
def through_lens(
    intrinsics: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    LENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Where unit directions fall, and the pixels a radian there along each axis."""
    if LENS == 0:
        sine = tl.sqrt(x * x + y * y)
        u, v = (columns - 1) * (1 - _half_turns(y, x)) / 2, (rows - 1) * _half_turns(sine, z)
        across, down = columns / (sine * 2 * _PI), rows / _PI
    else:
        across, down, xi = tl.load(intrinsics), tl.load(intrinsics + 1), tl.load(intrinsics + 4)
        k1, k2, shrink = tl.load(intrinsics + 5), tl.load(intrinsics + 6), 1 / (z + xi)
        square = (x * x + y * y) * shrink * shrink
        tangential = (1 + square * (k1 + square * k2)) * shrink
        u = across * x * tangential + tl.load(intrinsics + 2)
        v = down * y * tangential + tl.load(intrinsics + 3)
        if LENS == _FISHEYE:
            radial = (1 + square * (3 * k1 + square * 5 * k2)) * (1 + xi * z) * shrink * shrink
            zoom = tl.maximum(radial, tangential)
            across, down = across * zoom, down * zoom
    return u, v, across, down


@triton.jit
def _half_turns(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`atan2(y, x) / pi`, which Triton's language lacks: halve the angle twice, then sum a short series."""
    small, large = tl.minimum(tl.abs(x), tl.abs(y)), tl.maximum(tl.abs(x), tl.abs(y))
    tangent = tl.where(large > 0, small / large, 0)
    for _ in tl.static_range(2):
        tangent /= 1 + tl.sqrt(1 + tangent * tangent)
    series = tangent * 0
    for power in tl.static_range(21, 0, -2):
        series = 1 / power - series * tangent * tangent
    angle = tl.where((small == large) & (large > 0), 0.25, tangent * series * 4 / _PI)
    angle = tl.where(tl.abs(y) > tl.abs(x), 0.5 - angle, angle)
    angle = tl.where(x.to(tl.int64, bitcast=True) < 0, 1 - angle, angle)
    return tl.where(y.to(tl.int64, bitcast=True) < 0, -angle, angle)
