"""Pooling points in Triton. A program lists the points of one box in order, and a second kernel pools."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._points_in_boxes.gpu import load_frames, load_point

_POINTS, _RANKED, _ROWS, _CHANNELS = 2048, 64, 32, 32


def pool_cells(
    boxes: Tensor, points: Tensor, features: Tensor, winners: Tensor, members: Tensor, pooled: Tensor,
    mean: bool, from_bottom: bool, margin: float, record: Tensor,
) -> None:  # fmt: skip
    (count, *sizes), rows = members.shape, points.shape[0]
    pairs = members.new_empty((count, _POINTS), dtype=torch.int64)
    _list_members.launch(
        count,
        *(boxes, points, pairs, members, record, rows, *sizes, 0.5 * from_bottom, margin),
        POINTS=_POINTS,
        RANKED=_RANKED,
        warps=8,
    )
    _over_cells(_pool_cells, winners, members, pooled, features, mean)


def spread_cells(winners: Tensor, members: Tensor, incoming: Tensor, result: Tensor, mean: bool) -> None:
    _over_cells(_spread_cells, winners, members, incoming, result, mean)


def _over_cells(
    kernel: Kernel, winners: Tensor, members: Tensor, of_cells: Tensor, of_points: Tensor, mean: bool
) -> None:
    cells, (rows, channels) = members.numel() // members.shape[4], of_points.shape
    kernel.launch(
        blocks(cells, _ROWS) * blocks(channels, _CHANNELS),
        *(winners, members, of_cells, of_points, cells, members.shape[4], rows, channels),
        MEAN=mean,
        ROWS=_ROWS,
        CHANNELS=_CHANNELS,
    )


def pool_rows(
    boxes: Tensor, points: Tensor, features: Tensor, pooled: Tensor, empty: Tensor, from_bottom: bool,
    margin: float, record: Tensor,
) -> None:  # fmt: skip
    (samples, count, wanted, width), rows = pooled.shape, points.shape[1]
    members = empty.new_empty((samples * count, 1 + wanted))
    _list_first.launch(
        samples * count,
        *(boxes, points, members, empty, record, count, rows, wanted, 0.5 * from_bottom, margin),
        POINTS=_POINTS,
        warps=8,
    )
    _gather_rows.launch(
        samples * count * blocks(wanted, _ROWS),
        *(points, features, members, pooled, count, rows, wanted, width),
        ROWS=_ROWS,
        CHANNELS=_CHANNELS,
    )


@triton.jit
def _frame(boxes: tl.tensor, box: tl.tensor, record: tl.tensor, points: tl.tensor) -> tl.tuple:
    real: tl.constexpr = tl.float64 if points.dtype.element_ty == tl.float64 else tl.float32
    fields = load_frames(boxes, box + tl.arange(0, 1), box + 1, (7, 1), record, box >= 0, real, 3, False)
    frame: tl.tuple = (tl.sum(tl.where(tl.minimum(fields[3], fields[4]) < 0, float("nan"), fields[0])),)
    for field in tl.static_range(1, 8):
        frame += (tl.sum(fields[field]),)
    return frame


@triton.jit
def _locate(
    frame: tl.tuple, point: tl.tensor, wanted: tl.tensor, rise: tl.tensor, margin: tl.tensor
) -> tl.tuple:
    """Whether each point is inside, and its place from the box's lowest corner."""
    centre_x, centre_y, given_z, half_x, half_y, half_z, cos, sin = frame
    x, y, z = load_point(point, 1, wanted, cos.dtype, 3)
    along, across = (x - centre_x) * cos + (y - centre_y) * sin, (y - centre_y) * cos - (x - centre_x) * sin
    inside = wanted & (tl.abs(along) < half_x + margin) & (tl.abs(across) < half_y + margin)
    inside &= tl.abs(z - (given_z + 2 * rise * half_z)) <= half_z
    return inside, along + half_x, across + half_y, z - given_z + (1 - 2 * rise) * half_z


@triton.jit
def _divided(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def _cell(place: tl.tensor, half: tl.tensor, cells: tl.tensor) -> tl.tensor:
    size = _divided(2 * half, cells.to(half.dtype))
    found = _divided(place, tl.where(size > 0, size, 1.0))
    return tl.minimum(tl.where(found > 0, found, 0.0), (cells - 1).to(half.dtype)).to(tl.int64)


@Kernel
def _list_members(
    boxes: tl.tensor, points: tl.tensor, pairs: tl.tensor, members: tl.tensor, record: tl.tensor,
    rows: tl.int64, size_x: tl.int64, size_y: tl.int64, size_z: tl.int64, slots: tl.int64, rise: tl.float32,
    margin: tl.float32, POINTS: tl.constexpr, RANKED: tl.constexpr,
) -> None:  # fmt: skip
    """A block's points that are inside go to `pairs` with their cells, and are ranked a few at a time."""
    box, lane = tl.program_id(0).to(tl.int64), tl.arange(0, RANKED)
    frame, start = _frame(boxes, box, record, points), tl.zeros([], tl.int64)
    pairs += box * POINTS
    members += box * size_x * size_y * size_z * slots
    while start < rows:
        row = start + tl.arange(0, POINTS)
        inside, x, y, z = _locate(frame, points + row * 3, row < rows, rise, margin)
        total, done = tl.sum(inside.to(tl.int32)), 0
        if total > 0:
            cells = _cell(x, frame[3], size_x) * size_y + _cell(y, frame[4], size_y)
            cells = cells * size_z + _cell(z, frame[5], size_z)
            tl.store(pairs + tl.cumsum(inside.to(tl.int32), 0) - 1, cells << 32 | row, inside)
            tl.debug_barrier()
        while done < total:
            listed = done + lane < total
            pair = tl.load(pairs + done + lane, listed, -1)
            cell = (pair >> 32).to(tl.int32)
            same, own = cell[:, None] == cell[None, :], members + cell * slots
            earlier = tl.sum((same & (lane[None, :] < lane[:, None])).to(tl.int32), 1)
            before = tl.load(own, listed, 0)
            tl.debug_barrier()  # Every count is read before any is written.
            slot = before + earlier + 1
            tl.store(own + slot, pair.to(tl.int32), listed & (slot > 0) & (slot < slots))
            after = tl.minimum(before + tl.sum(same.to(tl.int32), 1), slots - 1)
            tl.store(own, after, listed & (earlier == 0))
            tl.debug_barrier()
            done += RANKED
        start += POINTS


@triton.jit
def _tile(
    members: tl.tensor, cells: tl.tensor, slots: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's cells and channels, which of them exist, and how many points each cell has."""
    strips = tl.cdiv(channels, CHANNELS).to(tl.int32)
    cell = (tl.program_id(0) // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(0) % strips * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    count = tl.minimum(tl.load(members + cell * slots, cell < cells, 0), (slots - 1).to(tl.int32))
    return cell, channel, (cell < cells) & (channel < channels), count


@Kernel
def _pool_cells(
    winners: tl.tensor, members: tl.tensor, pooled: tl.tensor, features: tl.tensor, cells: tl.int64,
    slots: tl.int64, rows: tl.int64, channels: tl.int64, MEAN: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = tl.float64 if features.dtype.element_ty == tl.float64 else tl.float32
    cell, channel, exists, count = _tile(members, cells, slots, channels, ROWS, CHANNELS)
    found = tl.full([ROWS, CHANNELS], 0.0 if MEAN else -float("inf"), real)
    winner, slot, most = tl.full([ROWS, CHANNELS], -1, tl.int32), 0, tl.max(count)
    while slot < most:
        row = tl.load(members + cell * slots + slot + 1, slot < count, -1)
        counts = exists & (row >= 0) & (row < rows)
        value = tl.load(features + row * channels + channel, counts, 0.0).to(real)
        if MEAN:
            found += value
        else:
            wins = counts & (value > found)
            found, winner = tl.where(wins, value, found), tl.where(wins, row, winner)
        slot += 1
    if MEAN:
        tl.store(pooled + cell * channels + channel, _divided(found, tl.maximum(count, 1).to(real)), exists)
    else:
        tl.store(pooled + cell * channels + channel, tl.where(winner >= 0, found, 0.0), exists)
        tl.store(winners + cell * channels + channel, winner, exists)


@Kernel
def _spread_cells(
    winners: tl.tensor, members: tl.tensor, incoming: tl.tensor, result: tl.tensor, cells: tl.int64,
    slots: tl.int64, rows: tl.int64, channels: tl.int64, MEAN: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    cell, channel, exists, count = _tile(members, cells, slots, channels, ROWS, CHANNELS)
    exists &= count > 0
    slope = tl.load(incoming + cell * channels + channel, exists, 0.0).to(result.dtype.element_ty)
    if MEAN:
        slope, slot, most = slope / tl.maximum(count, 1), 0, tl.max(count)
        while slot < most:
            row = tl.load(members + cell * slots + slot + 1, slot < count, -1)
            counts = exists & (row >= 0) & (row < rows)
            tl.atomic_add(result + row * channels + channel, slope, counts, sem="relaxed")
            slot += 1
    else:
        row = tl.load(winners + cell * channels + channel, exists, -1)
        tl.atomic_add(result + row * channels + channel, slope, (row >= 0) & (row < rows), sem="relaxed")


@Kernel
def _list_first(
    boxes: tl.tensor, points: tl.tensor, members: tl.tensor, empty: tl.tensor, record: tl.tensor,
    count: tl.int64, rows: tl.int64, wanted: tl.int64, rise: tl.float32, margin: tl.float32,
    POINTS: tl.constexpr,
) -> None:  # fmt: skip
    box = tl.program_id(0).to(tl.int64)
    frame, start, total = _frame(boxes, box, record, points), tl.zeros([], tl.int64), 0
    points += box // count * rows * 3
    members += box * (wanted + 1)
    while (start < rows) & (total <= wanted):
        row = start + tl.arange(0, POINTS)
        inside = _locate(frame, points + row * 3, row < rows, rise, margin)[0]
        slot = total + tl.cumsum(inside.to(tl.int32), 0)
        tl.store(members + slot, row, inside & (slot <= wanted))
        total = tl.max(slot)
        start += POINTS
    tl.store(members, tl.minimum(total, wanted))
    tl.store(empty + box, tl.where(total == 0, 1, 0))


@Kernel
def _gather_rows(
    points: tl.tensor, features: tl.tensor, members: tl.tensor, pooled: tl.tensor, count: tl.int64,
    rows: tl.int64, wanted: tl.int64, width: tl.int64, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(wanted, ROWS).to(tl.int32)
    box = (tl.program_id(0) // tiles).to(tl.int64)
    slot = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    members += box * (wanted + 1)
    total, left = tl.load(members), 0
    held = (slot < wanted) & (total > 0)
    row = box // count * rows + tl.load(members + 1 + slot % tl.maximum(total, 1), held, 0)
    while left < width:
        column = left + tl.arange(0, CHANNELS)[None, :]
        place = tl.load(points + row * 3 + column, held & (column < 3), 0.0).to(pooled.dtype.element_ty)
        rest = tl.load(
            features + row * (width - 3) + column - 3, held & (column >= 3) & (column < width), 0.0
        )
        value = tl.where(column < 3, place, rest.to(pooled.dtype.element_ty))
        tl.store(pooled + (box * wanted + slot) * width + column, value, (slot < wanted) & (column < width))
        left += CHANNELS
