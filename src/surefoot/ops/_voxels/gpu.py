"""Voxelizing in Triton.

A stable sort of the keys lines up each voxel's points in their first order. Nothing is atomic, so no result
depends on timing, and nothing grows with the grid.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._voxels.grid import Grid

_BLOCK = 256


def group(points: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    clouds, length, width = points.shape
    count, programs = clouds * length, blocks(clouds * length, _BLOCK)
    narrow = clouds * grid.cell_count < 2**31  # Which halves the sort's passes.
    keys = points.new_empty(count, dtype=torch.int32 if narrow else torch.int64)
    _write_keys.launch(
        programs,
        *(points, keys, *points.stride(), count, length, width),
        *(*grid.size, *grid.low, *grid.high, *grid.shape),
        BLOCK=_BLOCK,
    )
    groups = points.new_empty((4, count), dtype=torch.int32)
    longest_step = 1 << (length.bit_length() - 1)
    _find_runs.launch(programs, *keys.sort(stable=True), groups, count, longest_step, BLOCK=_BLOCK)
    return keys, groups


def fill(
    points: Tensor, grid: Grid, keys: Tensor, groups: Tensor, starts: Tensor | None, most: int,
    voxels: Tensor, cells: Tensor, counts: Tensor, rows: Tensor,
) -> None:  # fmt: skip
    if counts.numel() == 0:
        rows.fill_(-1)
        return
    (_, length, width), slots = points.shape, voxels.shape[1]
    _fill.launch(
        blocks(keys.shape[0], _BLOCK),
        *(points, keys, groups, starts, voxels if slots else None, cells, counts, rows),
        *(*points.stride(), keys.shape[0], length, width, slots or length, most, *grid.shape),
        COLUMNS=cells.shape[1],
        BLOCK=_BLOCK,
    )


@triton.jit
def _cell_along(
    value: tl.tensor, size: tl.tensor, low: tl.tensor, high: tl.tensor, cells: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The cell, and whether the value is in the range. Triton's `/` is approximate in float32."""
    start, side = tl.full(value.shape, low, value.dtype), tl.full(value.shape, size, value.dtype)
    inside = (start <= value) & (value < tl.full(value.shape, high, value.dtype))
    offset = tl.where(inside, value, start) - start
    quotient = offset / side if value.dtype == tl.float64 else tl.div_rn(offset, side)
    return tl.minimum(quotient.to(tl.int64), cells - 1), inside


@Kernel
def _write_keys(
    points: tl.tensor, keys: tl.tensor,
    cloud_stride: tl.int64, point_stride: tl.int64, column_stride: tl.int64,
    count: tl.int64, length: tl.int64, width: tl.int64,
    size_x: tl.float64, size_y: tl.float64, size_z: tl.float64,
    low_x: tl.float64, low_y: tl.float64, low_z: tl.float64,
    high_x: tl.float64, high_y: tl.float64, high_z: tl.float64,
    cells_x: tl.int64, cells_y: tl.int64, cells_z: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = tl.float64 if points.dtype.element_ty == tl.float64 else tl.float32
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    given, cloud = point < count, point // length
    source = points + cloud * cloud_stride + point % length * point_stride
    x, in_x = _cell_along(tl.load(source, given).to(real), size_x, low_x, high_x, cells_x)
    y, in_y = _cell_along(tl.load(source + column_stride, given).to(real), size_y, low_y, high_y, cells_y)
    z, in_z = _cell_along(tl.load(source + 2 * column_stride, given).to(real), size_z, low_z, high_z, cells_z)
    inside = in_x & in_y & in_z
    column = tl.full([], 3, tl.int64)
    while column < width:
        inside &= tl.abs(tl.load(source + column * column_stride, given).to(real)) < float("inf")
        column += 1
    key = ((cloud * cells_z + z) * cells_y + y) * cells_x + x
    tl.store(keys + point, tl.where(inside, key, -1).to(keys.dtype.element_ty), given)


@Kernel
def _find_runs(
    keys: tl.tensor, order: tl.tensor, groups: tl.tensor,
    count: tl.int64, longest_step: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """From each place in the sorted keys, search by halving for both ends of its run."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    given = place < count
    key = tl.load(keys + place, given, -1)
    inside = key >= 0
    first, last, step = place, place, longest_step
    while step > 0:
        before = tl.load(keys + first - step, inside & (first >= step), -2)
        after = tl.load(keys + last + step, inside & (last + step < count), -2)
        first, last = tl.where(before == key, first - step, first), tl.where(after == key, last + step, last)
        step //= 2
    column = groups + tl.load(order + place, given, 0)
    tl.store(column, tl.load(order + first, given).to(tl.int32), given)
    tl.store(column + count, (place - first).to(tl.int32), given)
    tl.store(column + 2 * count, (last - first + 1).to(tl.int32), given)
    tl.store(column + 3 * count, (inside & (place == first)).to(tl.int32), given)


@Kernel
def _fill(
    points: tl.tensor, keys: tl.tensor, groups: tl.tensor, starts: tl.tensor,
    voxels: tl.tensor, cells: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    cloud_stride: tl.int64, point_stride: tl.int64, column_stride: tl.int64,
    count: tl.int64, length: tl.int64, width: tl.int64, room: tl.int64, most: tl.int64,
    cells_x: tl.int64, cells_y: tl.int64, cells_z: tl.int64, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    given, cloud = point < count, point // length
    slots, sizes, seen = groups + count, groups + 2 * count, groups + 3 * count
    key = tl.load(keys + point, given, -1).to(tl.int64)
    inside = key >= 0
    earlier = tl.load(seen + cloud * length - 1, inside & (cloud > 0), 0)
    voxel = tl.load(seen + tl.load(groups + point, inside, 0), inside, 0) - earlier - 1
    slot = tl.load(slots + point, inside, 0)
    kept = inside & (voxel < most) & (slot < room)
    row = voxel + (cloud * most if starts is None else tl.load(starts + cloud, given, 0))
    tl.store(rows + point, tl.where(kept, row, -1), given)

    if voxels is not None:
        source = points + cloud * cloud_stride + point % length * point_stride
        target = voxels + (row * room + slot) * width
        column = tl.zeros([], tl.int64)
        while column < width:
            tl.store(target + column, tl.load(source + column * column_stride, kept), kept)
            column += 1

    leads = kept & (slot == 0)
    tl.store(counts + row, tl.minimum(tl.load(sizes + point, leads, 0), room).to(tl.int32), leads)
    cell = cells + row * COLUMNS + (COLUMNS - 3)
    if COLUMNS == 4:
        tl.store(cell - 1, cloud.to(tl.int32), leads)
    tl.store(cell, (key % cells_x).to(tl.int32), leads)
    tl.store(cell + 1, (key // cells_x % cells_y).to(tl.int32), leads)
    tl.store(cell + 2, (key // cells_x // cells_y % cells_z).to(tl.int32), leads)
