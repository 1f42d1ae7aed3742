"""Reached cells and dense tensors in Triton.

Each voxel is a candidate for the few cells that it may reach. A cell belongs to its first candidate, and is
numbered in that order, so the result does not depend on timing.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.compiling import compiled_together
from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks, on_rocm
from surefoot.ops._coords.gpu import first_slot, real_rows
from surefoot.ops._sparse_conv.gpu_plan import coarse_cell
from surefoot.ops._sparse_conv.plan import tries

_CANDIDATES = 1024
_ROWS, _CHANNELS = 32, 64
_LAST = tl.constexpr(2**62)


@compiled_together
def claim_cells(
    coords: Tensor, real: Tensor | None, grids: list[int], window: list[int], most: int,
    cells: Tensor, kept: Tensor, record: Tensor,
) -> None:  # fmt: skip
    """A slot holds a cell's packed coordinates, and its first candidate counted down from `_LAST`."""
    attempts, count, block = tries(window), coords.shape[0], 64 if on_rocm() else 32
    each, length, bits = prod(attempts), most + most // 4 + 1, [(side - 1).bit_length() for side in grids[5:]]
    table, programs = coords.new_full((length, 2), -1, dtype=torch.int64), blocks(count * each, _CANDIDATES)
    slots = coords.new_empty(count * each + programs)  # Each candidate's, then how many cells each block has.
    if real is not None:
        cells.zero_()
    _claim.launch(
        blocks(count * each, block),
        *(
            coords,
            real,
            table,
            slots,
            record,
            length,
            count,
            *attempts,
            *grids[:4],
            *grids[5:],
            *bits,
            *window,
        ),
        BLOCK=block,
        warps=1,
    )
    _count_firsts.launch(programs, table, slots, real, count, each, BLOCK=_CANDIDATES)
    _write_cells.launch(
        programs,
        table,
        slots,
        real,
        cells,
        kept,
        record,
        cells.shape[0],
        count,
        each,
        *bits,
        BLOCK=_CANDIDATES,
    )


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


@Kernel
def _claim(
    coords: tl.tensor, real: tl.tensor, table: tl.tensor, slots: tl.tensor, record: tl.tensor,
    length: tl.int64, count: tl.int64, tries_x: tl.int32, tries_y: tl.int32, tries_z: tl.int32,
    samples: tl.int32, fine_x: tl.int32, fine_y: tl.int32, fine_z: tl.int32,
    side_x: tl.int32, side_y: tl.int32, side_z: tl.int32,
    bits_x: tl.int32, bits_y: tl.int32, bits_z: tl.int32,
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
    lane = (first % each).to(tl.int32) + tl.arange(0, BLOCK)  # Division is much faster in int32.
    given, row, attempt = candidate < candidates, first // each + lane // each, lane % each
    sample, x, y, z, waiting = _cell_in_grid(
        coords, row, given, record, attempt == 0, samples, fine_x, fine_y, fine_z
    )
    x, _, has_x = coarse_cell(x, attempt // tries_z // tries_y, size_x, stride_x, padding_x, dilation_x)
    y, _, has_y = coarse_cell(y, attempt // tries_z % tries_y, size_y, stride_y, padding_y, dilation_y)
    z, _, has_z = coarse_cell(z, attempt % tries_z, size_z, stride_z, padding_z, dilation_z)
    wanted = waiting & has_x & has_y & has_z & ((x | y | z) >= 0) & (x < side_x) & (y < side_y) & (z < side_z)
    place = ((sample.to(tl.int64) << bits_x | x) << bits_y | y) << bits_z | z
    # The swap takes no mask. Idle lanes ask for a value that no slot holds, in slots that lie together.
    idle = tl.minimum(tl.program_id(0) % 1024 * BLOCK + tl.arange(0, BLOCK), length - 1)
    slot, waiting = tl.where(wanted, first_slot(place, 0, length), idle), wanted
    while tl.max(waiting.to(tl.int32)) > 0:
        empty = tl.where(waiting, -1, -2).to(tl.int64)
        held = tl.atomic_cas(table + 2 * slot, empty, place, sem="relaxed")
        waiting &= (held != -1) & (held != place)
        slot = tl.where(waiting, tl.where(slot + 1 < length, slot + 1, 0), slot)
    tl.atomic_max(table + 2 * slot + 1, -candidate + _LAST, wanted, sem="relaxed")
    tl.store(slots + candidate, tl.where(wanted, slot, -1).to(tl.int32), given)


@Kernel
def _count_firsts(
    table: tl.tensor, slots: tl.tensor, real: tl.tensor, count: tl.int64, each: tl.int64, BLOCK: tl.constexpr
) -> None:
    """Only first candidates keep their slots."""
    candidate = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + candidate, candidate < real_rows(real, count) * each, -1)
    is_first = tl.load(table + 2 * slot.to(tl.int64) + 1, slot >= 0, -1) == -candidate + _LAST
    tl.store(slots + candidate, -1, (slot >= 0) & ~is_first)
    tl.store(slots + count * each + tl.program_id(0), tl.sum(is_first.to(tl.int32)))


@Kernel
def _write_cells(
    table: tl.tensor, slots: tl.tensor, real: tl.tensor, cells: tl.tensor, kept: tl.tensor, record: tl.tensor,
    room: tl.int32, count: tl.int64, each: tl.int64, bits_x: tl.int64, bits_y: tl.int64, bits_z: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, candidates, lane = (
        tl.program_id(0).to(tl.int64),
        real_rows(real, count) * each,
        tl.arange(0, BLOCK),
    )
    if program * BLOCK >= tl.maximum(candidates, 1):
        return
    first, earlier = tl.zeros([], tl.int64), tl.zeros([BLOCK], tl.int32)
    while first < program:
        earlier += tl.load(slots + count * each + first + lane, first + lane < program, 0)
        first += BLOCK
    slot = tl.load(slots + program * BLOCK + lane, program * BLOCK + lane < candidates, -1)
    end = tl.sum(earlier) + tl.cumsum((slot >= 0).to(tl.int32), 0)
    wanted, cell = (slot >= 0) & (end <= room), cells.to(tl.pointer_type(tl.int64)) + 2 * (end - 1)
    place = tl.load(table + 2 * slot.to(tl.int64), wanted, 0)
    line = place >> bits_z
    plane = line >> bits_y
    sample = plane >> bits_x
    tl.store(cell, (plane - (sample << bits_x)) << 32 | sample, wanted)
    tl.store(cell + 1, (place - (line << bits_z)) << 32 | (line - (plane << bits_y)), wanted)
    if (program + 1) * BLOCK >= candidates:
        tl.store(kept, tl.minimum(tl.max(end), room))
        record_fault(record, (lane == BLOCK - 1) & (end > room), 4 * count + lane * 0, end)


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
