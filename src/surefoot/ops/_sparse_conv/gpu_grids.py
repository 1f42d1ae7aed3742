"""Reached cells and dense tensors in Triton.

Each voxel is a candidate for the few cells that it may reach. A cell belongs to its first candidate, and is
numbered in that order, so the result does not depend on timing.
"""

from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks, on_rocm
from surefoot.ops._coords.gpu import first_slot, real_rows

_CANDIDATES = 1024
_ROWS, _CHANNELS = 32, 64
_LAST = tl.constexpr(2**62)


class Claims(NamedTuple):
    """What `write_cells` needs.

    Attributes:
        table: In each slot, a cell's place in the grid, and its first candidate counted down from `_LAST`.
        slots: Each candidate's. After `_count_firsts`, only first candidates keep theirs.
        ends: How many cells belong to each block of candidates and those before it.
    """

    table: Tensor
    slots: Tensor
    ends: Tensor
    real: Tensor | None
    sizes: tuple[int, ...]

    def count(self) -> int:  # type: ignore[override]
        return int(self.ends[-1])


def claim_cells(
    coords: Tensor, real: Tensor | None, grids: list[int], window: list[int], most: int, record: Tensor
) -> Claims:
    # Without dilation, the offsets that reach a cell are a stride apart.
    tries = [blocks(window[axis], window[3 + axis] if window[9 + axis] == 1 else 1) for axis in range(3)]
    count, each, length, block = coords.shape[0], prod(tries), most + most // 4 + 1, 64 if on_rocm() else 32
    table = coords.new_full((length, 2), -1, dtype=torch.int64)
    slots, firsts = coords.new_empty(count * each), coords.new_empty(blocks(count * each, _CANDIDATES))
    _claim.launch(
        blocks(count * each, block),
        *(coords, real, table, slots, record, length, count, *tries, *grids[:4], *grids[5:], *window),
        BLOCK=block,
        warps=1,
    )
    _count_firsts.launch(firsts.shape[0], table, slots, real, firsts, count, each, BLOCK=_CANDIDATES)
    return Claims(table, slots, firsts.cumsum(0, dtype=torch.int32), real, (count, each, *grids[5:]))


def write_cells(claims: Claims, cells: Tensor, real: Tensor | None, record: Tensor | None) -> None:
    *tensors, sizes = claims
    programs = claims.ends.shape[0]
    _write_cells.launch(programs, *tensors, cells, real, record, cells.shape[0], *sizes, BLOCK=_CANDIDATES)


def copy_dense(
    features: Tensor, coords: Tensor, real: Tensor | None, dense: Tensor, back: bool, record: Tensor | None
) -> None:
    _copy_dense.launch(
        blocks(features.shape[0], _ROWS) * blocks(features.shape[1], _CHANNELS),
        *(features, coords, real, dense, record, features.shape[0], *dense.shape, *dense.stride()),
        BACK=back,
        ROWS=_ROWS,
        CHANNELS=_CHANNELS,
    )


@triton.jit
def _cell_in_grid(
    coords: tl.tensor, row: tl.tensor, given: tl.tensor, record: tl.tensor, reported: tl.tensor,
    samples: tl.tensor, side_x: tl.tensor, side_y: tl.tensor, side_z: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A row's coordinates, and whether they are to be used."""
    sample, x = tl.load(coords + 4 * row, given, 0), tl.load(coords + 4 * row + 1, given, 0)
    y, z = tl.load(coords + 4 * row + 2, given, 0), tl.load(coords + 4 * row + 3, given, 0)
    bad_sample, bad_x, bad_y = (
        (sample < 0) | (sample >= samples),
        (x < 0) | (x >= side_x),
        (y < 0) | (y >= side_y),
    )
    bad = bad_sample | bad_x | bad_y | (z < 0) | (z >= side_z)
    if record is not None:
        column = tl.where(bad_sample, 0, tl.where(bad_x, 1, tl.where(bad_y, 2, 3)))
        value = tl.where(bad_sample, sample, tl.where(bad_x, x, tl.where(bad_y, y, z)))
        record_fault(record, given & bad & reported, 4 * row + column, value)
    return sample, x, y, z, given & ~bad


@triton.jit
def _reached(
    value: tl.tensor, attempt: tl.tensor, side: tl.tensor,
    size: tl.tensor, stride: tl.tensor, padding: tl.tensor, dilation: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    offset = tl.where(dilation == 1, (value + padding) % stride + attempt * stride, attempt)
    moved = value + padding - offset * dilation
    cell = moved // stride
    return cell, (offset < size) & (moved >= 0) & (cell * stride == moved) & (cell < side)


@Kernel
def _claim(
    coords: tl.tensor, real: tl.tensor, table: tl.tensor, slots: tl.tensor, record: tl.tensor,
    length: tl.int64, count: tl.int64, tries_x: tl.int32, tries_y: tl.int32, tries_z: tl.int32,
    samples: tl.int32, fine_x: tl.int32, fine_y: tl.int32, fine_z: tl.int32,
    side_x: tl.int32, side_y: tl.int32, side_z: tl.int32,
    size_x: tl.int32, size_y: tl.int32, size_z: tl.int32,
    stride_x: tl.int32, stride_y: tl.int32, stride_z: tl.int32,
    padding_x: tl.int32, padding_y: tl.int32, padding_z: tl.int32,
    dilation_x: tl.int32, dilation_y: tl.int32, dilation_z: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, each = tl.program_id(0).to(tl.int64) * BLOCK, tries_x * tries_y * tries_z
    candidates = real_rows(real, count) * each
    if first >= candidates:
        return
    candidate = first + tl.arange(0, BLOCK)
    given, row = candidate < candidates, candidate // each
    attempt = (candidate - row * each).to(tl.int32)
    sample, x, y, z, waiting = _cell_in_grid(
        coords, row, given, record, attempt == 0, samples, fine_x, fine_y, fine_z
    )
    x, has_x = _reached(x, attempt // tries_z // tries_y, side_x, size_x, stride_x, padding_x, dilation_x)
    y, has_y = _reached(y, attempt // tries_z % tries_y, side_y, size_y, stride_y, padding_y, dilation_y)
    z, has_z = _reached(z, attempt % tries_z, side_z, size_z, stride_z, padding_z, dilation_z)
    wanted = waiting & has_x & has_y & has_z
    place = ((sample.to(tl.int64) * side_x + x) * side_y + y) * side_z + z
    # The swap takes no mask. Finished lanes ask for a value that no slot holds, each in a slot of its own.
    slot, waiting = first_slot(tl.where(wanted, place, candidate), 0, length), wanted
    while tl.max(waiting.to(tl.int32)) > 0:
        empty = tl.where(waiting, -1, -2).to(tl.int64)
        held = tl.atomic_cas(table + 2 * slot, empty, place, sem="relaxed")
        waiting &= (held != -1) & (held != place)
        slot = tl.where(waiting, tl.where(slot + 1 < length, slot + 1, 0), slot)
    tl.atomic_max(table + 2 * slot + 1, -candidate + _LAST, wanted, sem="relaxed")
    tl.store(slots + candidate, tl.where(wanted, slot, -1).to(tl.int32), given)


@Kernel
def _count_firsts(
    table: tl.tensor, slots: tl.tensor, real: tl.tensor, firsts: tl.tensor,
    count: tl.int64, each: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    candidate = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + candidate, candidate < real_rows(real, count) * each, -1)
    is_first = tl.load(table + 2 * slot.to(tl.int64) + 1, slot >= 0, -1) == -candidate + _LAST
    tl.store(slots + candidate, -1, (slot >= 0) & ~is_first)
    tl.store(firsts + tl.program_id(0), tl.sum(is_first.to(tl.int32)))


@Kernel
def _write_cells(
    table: tl.tensor, slots: tl.tensor, ends: tl.tensor, real: tl.tensor,
    cells: tl.tensor, kept: tl.tensor, record: tl.tensor,
    room: tl.int32, count: tl.int64, each: tl.int64, side_x: tl.int64, side_y: tl.int64, side_z: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, candidates = tl.program_id(0).to(tl.int64), real_rows(real, count) * each
    if program == 0:
        total, one = tl.load(ends + tl.num_programs(0) - 1), tl.arange(0, 1)
        if kept is not None:
            tl.store(kept, tl.minimum(total, room))
        if record is not None:
            record_fault(record, one + total > room, one, one + total)
    if program * BLOCK >= candidates:
        return
    candidate = program * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + candidate, candidate < candidates, -1)
    number = tl.load(ends + program - 1, program > 0, 0) + tl.cumsum((slot >= 0).to(tl.int32), 0) - 1
    wanted, cell = (
        (slot >= 0) & (number < room),
        cells.to(tl.pointer_type(tl.int64)) + 2 * number.to(tl.int64),
    )
    place = tl.load(table + 2 * slot.to(tl.int64), wanted, 0)
    line = place // side_z
    plane = line // side_y
    tl.store(cell, (plane % side_x << 32) | (plane // side_x), wanted)
    tl.store(cell + 1, (place % side_z << 32) | (line % side_y), wanted)


@Kernel
def _copy_dense(
    features: tl.tensor, coords: tl.tensor, real: tl.tensor, dense: tl.tensor, record: tl.tensor,
    count: tl.int64, samples: tl.int32, channels: tl.int64,
    side_x: tl.int32, side_y: tl.int32, side_z: tl.int32,
    by_sample: tl.int64, by_channel: tl.int64, by_x: tl.int64, by_y: tl.int64, by_z: tl.int64,
    BACK: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(channels, CHANNELS)
    row, channel = (
        program // strips * ROWS + tl.arange(0, ROWS),
        program % strips * CHANNELS + tl.arange(0, CHANNELS),
    )
    given, reported = row < real_rows(real, count), program % strips == 0
    sample, x, y, z, used = _cell_in_grid(
        coords, row, given, record, reported, samples, side_x, side_y, side_z
    )
    place = (
        sample.to(tl.int64) * by_sample
        + x.to(tl.int64) * by_x
        + y.to(tl.int64) * by_y
        + z.to(tl.int64) * by_z
    )
    dense += place[:, None] + channel[None, :] * by_channel
    features += row[:, None] * channels + channel[None, :]
    wanted = used[:, None] & (channel < channels)[None, :]
    if BACK:
        tl.store(features, tl.load(dense, wanted, 0), (row < count)[:, None] & (channel < channels)[None, :])
    else:
        tl.store(dense, tl.load(features, wanted), wanted)
