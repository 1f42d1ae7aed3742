"""Numbering the rows of groups, and summing runs of rows, in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks

_BLOCK, _ROWS, _CHANNELS = 128, 8, 128


def number_rows(groups: Tensor, count: int, ranks: Tensor) -> None:
    """`groups` are below `count`."""
    rows, taken = groups.shape[0], groups.new_zeros(count, dtype=torch.int32)
    _number_rows.launch(
        blocks(rows, _BLOCK), groups, taken, ranks, rows, groups.stride(0), ranks.stride(0), BLOCK=_BLOCK
    )


def move_runs(
    values: Tensor,
    cells: Tensor,
    lengths: Tensor,
    starts: Tensor,
    sums: Tensor,
    backward: bool,
    record: Tensor,
) -> None:
    _move_runs.launch(
        starts.shape[0] * blocks(values.shape[1], _CHANNELS),
        *(values, cells, lengths, starts, sums, record, values.shape[0], *sums.shape),
        BACKWARD=backward,
        ROWS=_ROWS,
        CHANNELS=_CHANNELS,
    )


@Kernel
def _number_rows(
    groups: tl.tensor, taken: tl.tensor, ranks: tl.tensor, rows: tl.int64, group_stride: tl.int64,
    rank_stride: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    group = tl.load(groups + row * group_stride, row < rows, 0)
    tl.store(
        ranks + row * rank_stride, tl.atomic_add(taken + group, 1, row < rows, sem="relaxed"), row < rows
    )


@Kernel
def _move_runs(
    values: tl.tensor, cells: tl.tensor, lengths: tl.tensor, starts: tl.tensor, sums: tl.tensor,
    record: tl.tensor, rows: tl.int64, samples: tl.int64, depth: tl.int64, height: tl.int64, width: tl.int64,
    channels: tl.int64, BACKWARD: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = tl.float64 if sums.dtype.element_ty == tl.float64 else tl.float32
    strips = tl.cdiv(channels, CHANNELS).to(tl.int32)
    run, channel = tl.program_id(0) // strips, tl.program_id(0) % strips * CHANNELS + tl.arange(0, CHANNELS)
    start = tl.load(starts + run).to(tl.int64)
    stop = start + tl.load(lengths + run)
    good, cell = (start >= 0) & (start < rows) & (stop <= rows), tl.zeros([], tl.int64)
    sides = samples, depth, height, width
    for axis in tl.static_range(4):
        place = tl.load(cells + start * 4 + (3 - axis if axis < 2 else axis - 2), good, -1)
        good, cell = good & (place >= 0) & (place < sides[axis]), cell * sides[axis] + place
    if good:
        wanted, own = channel < channels, sums + cell * channels + channel
        total = tl.zeros([ROWS, CHANNELS], real)
        if BACKWARD:
            total += tl.load(own, wanted).to(real)[None, :]
        while start < stop:
            row = start + tl.arange(0, ROWS)[:, None]
            places, exists = values + row * channels + channel[None, :], (row < stop) & wanted[None, :]
            if BACKWARD:
                tl.store(places, total, exists)
            else:
                total += tl.load(places, exists, 0.0).to(real)
            start += ROWS
        if not BACKWARD:
            tl.store(own, tl.sum(total, 0), wanted)
    else:
        one = tl.arange(0, 1)
        record_fault(record, one == 0, run + one, start + one)
