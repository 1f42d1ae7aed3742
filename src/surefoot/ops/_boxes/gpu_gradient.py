"""The gradient of aligned IoU in Triton, in float64.

Moving a side changes the shared area by the length of it that lies in the other box. A side on the other's
outline counts half, which gives identical boxes a gradient of zero.
"""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._boxes import checks
from surefoot.ops._boxes.gpu_table import BLOCK, widen

_PARALLEL = tl.constexpr(checks.PARALLEL)


def aligned_overlap_backward(
    a: Tensor, b: Tensor, overlap: Tensor, gradient: Tensor, over_first: bool, to_a: Tensor, to_b: Tensor
) -> None:
    count, width = a.shape
    _gradient.launch(
        blocks(count, BLOCK),
        a,
        b,
        overlap,
        gradient,
        to_a,
        to_b,
        count,
        int(over_first),
        WIDTH=width,
        BLOCK=BLOCK,
    )


@triton.jit
def _clip(middle: tl.tensor, step: tl.tensor, half: tl.tensor, span: tl.tuple) -> tl.tuple:
    """Narrow `span = (first, last, weight)` to the `t` at which `|middle + t * step| <= half`."""
    level = tl.abs(step) < _PARALLEL
    centre, radius = -middle / step, half / tl.abs(step)
    share = tl.where(tl.abs(middle) < half, 1.0, tl.where(tl.abs(middle) == half, 0.5, 0.0))
    return (
        tl.where(level, span[0], tl.maximum(span[0], centre - radius)),
        tl.where(level, span[1], tl.minimum(span[1], centre + radius)),
        tl.where(level, span[2] * share, span[2]),
    )


@triton.jit
def _side_within(
    x: tl.tensor, y: tl.tensor, nx: tl.tensor, ny: tl.tensor, out: tl.tensor, half: tl.tensor, other: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Length and moment of the part in `other` of the side that lies `out` along the normal from `(x, y)`."""
    span = _clip(x + out * nx, -ny, other[2] / 2, (-half, half, 1.0))
    first, last, weight = _clip(y + out * ny, nx, other[3] / 2, span)
    length = weight * tl.maximum(last - first, 0.0)
    return length, length * (first + last) / 2


@triton.jit
def area_gradient(own: tl.tuple, other: tl.tuple, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    """Of the shared area, by the five numbers of `own`, which is turned from `other` by the given angle."""
    dx, dy = own[0] - other[0], own[1] - other[1]
    x, y = dx * other[5] + dy * other[6], dy * other[5] - dx * other[6]
    w, h = own[2] / 2, own[3] / 2
    front, front_moment = _side_within(x, y, cos, sin, w, h, other)
    left, left_moment = _side_within(x, y, -sin, cos, h, w, other)
    back, back_moment = _side_within(x, y, -cos, -sin, w, h, other)
    right, right_moment = _side_within(x, y, sin, -cos, h, w, other)
    forward, sideways = front - back, left - right
    return (
        forward * own[5] - sideways * own[6],
        forward * own[6] + sideways * own[5],
        (front + back) / 2,
        (left + right) / 2,
        -(front_moment + left_moment + back_moment + right_moment),
    )


@triton.jit
def _load_box(row: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """x, y, w, h, angle, cosine, sine, z and depth. A flat box has a depth of 1."""
    x, y = widen(tl.load(row, inside, 0.0)), widen(tl.load(row + 1, inside, 0.0))
    w, h = widen(tl.load(row + WIDTH // 2, inside, 0.0)), widen(tl.load(row + WIDTH // 2 + 1, inside, 0.0))
    angle = widen(tl.load(row + WIDTH - 1, inside, 0.0))
    z, depth = tl.zeros_like(x), tl.zeros_like(x) + 1
    if WIDTH == 7:
        z, depth = widen(tl.load(row + 2, inside, 0.0)), widen(tl.load(row + 5, inside, 0.0))
    return x, y, w, h, angle, tl.cos(angle), tl.sin(angle), z, depth


@triton.jit
def _store_gradient(
    row: tl.tensor, inside: tl.tensor, overlapping: tl.tensor, own: tl.tuple, other: tl.tuple, cos: tl.tensor,
    sin: tl.tensor, shared: tl.tensor, by_shared: tl.tensor, by_size: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    top, bottom = own[7] - other[7] + own[8] / 2, own[7] - other[7] - own[8] / 2
    roof = other[8] / 2
    height = tl.minimum(top, roof) - tl.maximum(bottom, -roof)
    by_x, by_y, by_w, by_h, by_angle = area_gradient(own, other, cos, sin)
    by_area = by_shared * height
    by_w = by_area * by_w + by_size * own[3] * own[8]
    by_h = by_area * by_h + by_size * own[2] * own[8]
    if WIDTH == 7:
        top_within = tl.where(top < roof, 1.0, tl.where(top == roof, 0.5, 0.0))
        bottom_within = tl.where(bottom > -roof, 1.0, tl.where(bottom == -roof, 0.5, 0.0))
        by_height = tl.where(height > 0, by_shared * shared / height, 0.0)
        by_z = by_height * (top_within - bottom_within)
        by_depth = by_height * (top_within + bottom_within) / 2 + by_size * own[2] * own[3]
        columns: tl.tuple = (by_area * by_x, by_area * by_y, by_z, by_w, by_h, by_depth, by_area * by_angle)
    else:
        columns = (by_area * by_x, by_area * by_y, by_w, by_h, by_area * by_angle)
    for column in tl.static_range(WIDTH):
        value = tl.where(overlapping, columns[column], 0.0)
        tl.store(row + column, value if row.dtype.element_ty == tl.float64 else value.to(tl.float32), inside)


@Kernel
def _gradient(
    a: tl.tensor, b: tl.tensor, overlap: tl.tensor, gradient: tl.tensor, to_a: tl.tensor, to_b: tl.tensor,
    count: tl.int64, over_first: tl.int32, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, start = row < count, row * WIDTH
    ratio, incoming = widen(tl.load(overlap + row, inside, 0.0)), widen(tl.load(gradient + row, inside, 0.0))
    box_a, box_b = _load_box(a + start, inside, WIDTH), _load_box(b + start, inside, WIDTH)
    size_a, size_b = box_a[2] * box_a[3] * box_a[8], box_b[2] * box_b[3] * box_b[8]
    whole = tl.where(over_first != 0, size_a, (size_a + size_b) / (1 + ratio))
    by_shared = incoming * tl.where(over_first != 0, 1.0, 1 + ratio) / whole
    by_size_a = -incoming * ratio / whole
    by_size_b = tl.where(over_first != 0, 0.0, by_size_a)
    cos, sin = tl.cos(box_a[4] - box_b[4]), tl.sin(box_a[4] - box_b[4])
    shared, touch = ratio * whole, ratio > 0
    _store_gradient(to_a + start, inside, touch, box_a, box_b, cos, sin, shared, by_shared, by_size_a, WIDTH)
    _store_gradient(to_b + start, inside, touch, box_b, box_a, cos, -sin, shared, by_shared, by_size_b, WIDTH)
