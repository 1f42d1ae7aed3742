"""Principal axes in Triton, a neighbourhood a thread."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._neighbourhoods import jacobi
from surefoot.ops._points.gpu_clouds import load_point

_STEPS = tl.constexpr(jacobi.STEPS)
_BLOCK = 128


def find_axes(points: Tensor, members: Tensor, variances: Tensor, axes: Tensor) -> None:
    _find_axes.launch(
        blocks(len(points), _BLOCK), points, members, variances, axes, *members.shape, BLOCK=_BLOCK
    )


@Kernel
def _find_axes(
    points: tl.tensor, members: tl.tensor, variances: tl.tensor, axes: tl.tensor,
    count: tl.int64, size: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    xx, yy, zz, xy, yz, zx = _covariance(points, members, tl.minimum(row, count - 1), size)
    zero = tl.zeros([BLOCK], tl.float64)
    # Each is a value of its own: Triton would take `bx = cx` for no change if they began as one.
    ax, ay, az = zero + 1, zero + 0, zero + 0
    bx, by, bz = zero + 0, zero + 1, zero + 0
    cx, cy, cz = zero + 0, zero + 0, zero + 1
    step = 0
    while step < _STEPS:
        gap = (yy - xx) / 2
        root = tl.sqrt(gap * gap + xy * xy)
        divisor = tl.where(gap < 0, gap - root, gap + root)
        tan = tl.where(divisor != 0, xy / divisor, 0)
        cos = 1 / tl.sqrt(1 + tan * tan)
        sin = tan * cos
        xx, yy, zz = yy + tan * xy, zz, xx - tan * xy
        xy, yz, zx = sin * zx + cos * yz, cos * zx - sin * yz, zero
        ax, bx, cx = sin * ax + cos * bx, cx, cos * ax - sin * bx
        ay, by, cy = sin * ay + cos * by, cy, cos * ay - sin * by
        az, bz, cz = sin * az + cos * bz, cz, cos * az - sin * bz
        step += 1
    _store_vector(variances + row * 3, xx, yy, zz, row < count)
    _store_vector(axes + row * 9, ax, ay, az, row < count)
    _store_vector(axes + row * 9 + 3, bx, by, bz, row < count)
    _store_vector(axes + row * 9 + 6, cx, cy, cz, row < count)


@triton.jit
def _covariance(
    points: tl.tensor, members: tl.tensor, row: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Times `size`. Sums are taken about the point itself, so that far from the origin no digits are lost."""
    own_x, own_y, own_z = load_point(points, row)
    zero = tl.zeros(row.shape, tl.float64)
    sx, sy, sz, xx, yy, zz, xy, yz, zx = zero, zero, zero, zero, zero, zero, zero, zero, zero
    slot = 0
    while slot < size:
        x, y, z = load_point(points, tl.load(members + row * size + slot))
        x, y, z = x - own_x, y - own_y, z - own_z
        sx, sy, sz = sx + x, sy + y, sz + z
        xx, yy, zz, xy, yz, zx = xx + x * x, yy + y * y, zz + z * z, xy + x * y, yz + y * z, zx + z * x
        slot += 1
    mx, my, mz = sx / size.to(tl.float64), sy / size.to(tl.float64), sz / size.to(tl.float64)
    return xx - sx * mx, yy - sy * my, zz - sz * mz, xy - sx * my, yz - sy * mz, zx - sz * mx


@triton.jit
def _store_vector(vector: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(vector, x, wanted)
    tl.store(vector + 1, y, wanted)
    tl.store(vector + 2, z, wanted)
