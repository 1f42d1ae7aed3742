"""Planning in Triton.

A voxel of a scan has about four of its 27 neighbours. Rows are sorted by which ones they have, so that a tile
needs about six offsets where 128 rows in their first order need twenty.
"""

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._coords.gpu import real_rows, rows_of
from surefoot.ops._sparse_conv.plan import MUTUAL, TILE, TO_FINE, Pairs, Plan

_SPAN = 32
_LOOKUPS, _WARPS = 64, 1


def write_plan(
    table: Tensor,
    read: Tensor,
    written: Tensor,
    real: Tensor | None,
    geometry: list[int],
    way: int,
    plan: Plan,
) -> None:
    (volume, tiles), count = plan.counts.shape, written.shape[0]
    scratch = table.new_full((count * (1 + volume),), -1)  # Each row's pattern, then each row's neighbours.
    asked = volume // 2 + 1 if way == MUTUAL else volume
    span = 8 if asked <= 8 else 16
    _find_neighbours.launch(
        blocks(count, _LOOKUPS // span),
        *(table, read, written, real, _flips(*geometry[:3], table.device), scratch),
        *(table.shape[0], count, asked, *geometry),
        TO_FINE=way == TO_FINE,
        MUTUAL=way == MUTUAL,
        ROWS=_LOOKUPS // span,
        SPAN=span,
        warps=_WARPS,
    )
    # Each byte of the patterns costs the sort a pass. Padding keeps the greatest, and so stays last.
    order = (scratch[:count].byte() if volume <= 8 else scratch[:count]).sort(stable=True).indices
    _arrange.launch(tiles, scratch, order, *plan, count, volume, TILE=TILE, SPAN=_SPAN, warps=8)


@cache
def _flips(size_x: int, size_y: int, size_z: int, device: torch.device) -> Tensor:
    """What a neighbour at each offset flips in its row's pattern, which starts as all ones.

    Far offsets are rarest, and take the high bits. Flipping the lower bits too makes the order a Gray code,
    in which successive patterns differ least. Together these save a tenth of the products.
    """
    size = np.array([[size_x], [size_y], [size_z]])
    distances = np.abs(np.indices((size_x, size_y, size_z)).reshape(3, -1) - (size - 1) / 2).sum(0)
    bits = distances.argsort(kind="stable").argsort() * 31 // max(len(distances), 31)
    return torch.tensor((2 << bits) - 1, dtype=torch.int32, device=device)


def write_pairs(plan: Plan, pairs: Pairs) -> None:
    volume, tiles = plan.counts.shape
    ends = plan.counts.view(-1).cumsum(0)
    _write_pairs.launch(tiles, plan.rows, plan.offsets, ends, *pairs, volume, pairs.rows.shape[1], TILE=TILE)


@triton.jit
def _neighbour(
    value: tl.tensor, shift: tl.tensor, stride: tl.tensor, TO_FINE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its coordinate on one axis, and whether there is such an int32."""
    if TO_FINE:
        moved = value.to(tl.int64) - shift
        there = moved // stride  # Only exact quotients count, so the rounding does not matter.
        return there, (there * stride == moved) & (there == there.to(tl.int32))
    else:  # noqa: RET505  Triton compiles whatever follows a return.
        there = value.to(tl.int64) * stride + shift
        return there, there == there.to(tl.int32)


@triton.jit
def _note(
    flips: tl.tensor, scratch: tl.tensor, count: tl.tensor, volume: tl.tensor,
    row: tl.tensor, offset: tl.tensor, neighbour: tl.tensor, wanted: tl.tensor,
) -> None:  # fmt: skip
    tl.store(scratch + count + row.to(tl.int64) * volume + offset, neighbour.to(tl.int32), wanted)
    flip = tl.load(flips + tl.where(wanted, offset, 0))  # A contiguous load would get a layout of its own.
    tl.atomic_xor(scratch + row, flip, wanted, sem="relaxed")


@Kernel
def _find_neighbours(
    table: tl.tensor, read: tl.tensor, written: tl.tensor, real: tl.tensor, flips: tl.tensor,
    scratch: tl.tensor, slots: tl.int64, count: tl.int64, asked: tl.int32,
    size_x: tl.int32, size_y: tl.int32, size_z: tl.int32,
    stride_x: tl.int32, stride_y: tl.int32, stride_z: tl.int32,
    padding_x: tl.int32, padding_y: tl.int32, padding_z: tl.int32,
    dilation_x: tl.int32, dilation_y: tl.int32, dilation_z: tl.int32,
    TO_FINE: tl.constexpr, MUTUAL: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Lookups lie along one axis, which keeps all their loads in one layout."""
    lookup = tl.arange(0, ROWS * SPAN)
    row, offset = tl.program_id(0).to(tl.int64) * ROWS + lookup // SPAN, lookup % SPAN
    given, coord, volume = row < real_rows(real, count), written + 4 * row, size_x * size_y * size_z
    sample, own_x = tl.load(coord, given, 0).to(tl.int64), tl.load(coord + 1, given, 0)
    own_y, own_z = tl.load(coord + 2, given, 0), tl.load(coord + 3, given, 0)
    left = asked
    while left > 0:
        wanted, line = given & (offset < asked), offset // size_z
        x, has_x = _neighbour(own_x, line // size_y * dilation_x - padding_x, stride_x, TO_FINE)
        y, has_y = _neighbour(own_y, line % size_y * dilation_y - padding_y, stride_y, TO_FINE)
        z, has_z = _neighbour(own_z, offset % size_z * dilation_z - padding_z, stride_z, TO_FINE)
        low, high = (x << 32) | (sample & 0xFFFFFFFF), (z << 32) | (y & 0xFFFFFFFF)
        found = rows_of(table, read, slots, low, high, wanted & has_x & has_y & has_z)
        _note(flips, scratch, count, volume, row, offset, found, found >= 0)
        if MUTUAL:
            _note(
                flips, scratch, count, volume, found, volume - 1 - offset, row, (found >= 0) & (found != row)
            )
        offset, left = offset + SPAN, left - SPAN


@Kernel
def _arrange(
    scratch: tl.tensor, order: tl.tensor, rows: tl.tensor, offsets: tl.tensor, counts: tl.tensor,
    count: tl.int64, volume: tl.int64, TILE: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    tile, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    row = tl.load(order + tile * TILE + lane, tile * TILE + lane < count, -1)
    rows, offsets = rows + tile * (1 + volume) * TILE, offsets + tile * (1 + volume)
    tl.store(rows + lane, row.to(tl.int32))
    listed, first = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    while first < volume:
        offset = first + tl.arange(0, SPAN)
        wanted = (offset < volume)[:, None] & (row >= 0)[None, :]
        found = tl.load(scratch + count + row[None, :] * volume + offset[:, None], wanted, -1)
        total = tl.sum((found >= 0).to(tl.int32), 1)
        tl.store(counts + offset.to(tl.int64) * tl.num_programs(0) + tile, total, offset < volume)
        is_listed = total > 0
        step = listed + tl.cumsum(is_listed.to(tl.int32), 0)
        tl.store(offsets + step, offset, is_listed)
        tl.store(rows + step[:, None] * TILE + lane[None, :], found, is_listed[:, None])
        listed += tl.sum(is_listed.to(tl.int32))
        first += SPAN
    tl.store(offsets, listed)


@Kernel
def _write_pairs(
    rows: tl.tensor, offsets: tl.tensor, ends: tl.tensor, pairs: tl.tensor, starts: tl.tensor,
    volume: tl.int64, room: tl.int64, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tile, tiles, lane = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, TILE)
    rows, offsets = rows + tile * (1 + volume) * TILE + lane, offsets + tile * (1 + volume)
    written, step = tl.load(rows), tl.load(offsets)
    while step > 0:
        read, part = tl.load(rows + step * TILE), tl.load(offsets + step).to(tl.int64) * tiles + tile
        place = tl.load(ends + part - 1, part > 0, 0) + tl.cumsum((read >= 0).to(tl.int32), 0) - 1
        tl.store(pairs + place, read, read >= 0)
        tl.store(pairs + room + place, written, read >= 0)
        step -= 1
    offset = tile
    while offset <= volume:
        tl.store(starts + offset, tl.load(ends + offset * tiles - 1, offset > 0, 0))
        offset += tiles
