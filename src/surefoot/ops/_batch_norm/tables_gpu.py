"""Adding up, in a fixed order, the tables in which each program of a kernel has left a row."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import blocks
from surefoot._runtime.rehearsed import RehearsedKernel


def add_parts(table: Tensor) -> Tensor:
    """The sum over the second axis. For a few hundred short rows, torch's takes several times as long."""
    groups, parts, *shape = table.shape
    if parts == 1:
        return table[:, 0]
    sums, size = table.new_empty((groups, *shape)), table.shape[2:].numel()
    rows, columns = (256, 8) if size <= 2048 else (64, 32) if parts > 16 else (4, 512)
    _add_parts.launch(groups * blocks(size, columns), table, sums, parts, size, ROWS=rows, COLUMNS=columns)
    return sums


def merge_moments(table: Tensor) -> Tensor:
    merged = table.new_empty((1, *table.shape[1:]))
    _launch_settle(merged, table, (None, None, None), 0.0, 0.0, settles=False)
    return merged


def settle(statistics: Tensor, table: Tensor, running: tuple, momentum: float | None, eps: float) -> None:
    mean, variance, batches = running
    _launch_settle(
        statistics,
        table,
        (mean, variance, batches if momentum is None else None),
        momentum or 0.0,
        eps,
        settles=True,
    )


def _launch_settle(
    result: Tensor, table: Tensor, running: tuple, momentum: float, eps: float, settles: bool
) -> None:
    parts, _, channels = table.shape
    tensors = (table, result, *running)
    _settle.launch(
        blocks(channels, 4),
        *tensors,
        channels,
        parts,
        momentum,
        eps,
        SETTLES=settles,
        ROWS=256,
        CHANNELS=4,
        warps=8,
    )


@RehearsedKernel
def _add_parts(
    table: tl.tensor, sums: tl.tensor, parts: tl.int32, size: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    runs = ((size + COLUMNS - 1) // COLUMNS).to(tl.int32)
    group, c = (
        tl.program_id(0) // runs,
        (tl.program_id(0) % runs).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :],
    )
    total, first = tl.zeros([ROWS, COLUMNS], table.dtype.element_ty), 0
    while first < parts:
        part = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(table + (group * parts + part) * size + c, (part < parts) & (c < size), 0.0)
        first += ROWS
    tl.store(sums + group * size + c, tl.sum(total, 0, keep_dims=True), c < size)


@RehearsedKernel
def _settle(
    table: tl.tensor, result: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor, batches: tl.tensor,
    channels: tl.int32, parts: tl.int32, momentum: tl.float64, eps: tl.float64,
    SETTLES: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """From each part's mean, squared deviations and count, to the whole's or to a layer's statistics."""
    real: tl.constexpr = table.dtype.element_ty
    c = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    if running_mean is not None:  # Before any thread can have written them.
        old_mean, old_var = tl.load(running_mean + c, c < channels), tl.load(running_var + c, c < channels)
    means, squares = tl.zeros([ROWS, CHANNELS], real), tl.zeros([ROWS, CHANNELS], real)
    counts, first = tl.zeros([ROWS, CHANNELS], real), 0
    # Each slot merges its own parts, and then the slots merge: no difference of large squares.
    while first < parts:
        part = first + tl.arange(0, ROWS)[:, None]
        inside, at = (part < parts) & (c < channels), table + part.to(tl.int64) * 3 * channels + c
        step, more = tl.load(at, inside, 0.0) - means, tl.load(at + 2 * channels, inside, 0.0)
        share = more / tl.maximum(counts + more, 1.0)
        squares += tl.load(at + channels, inside, 0.0) + step * counts * share * step
        means += step * share
        counts += more
        first += ROWS
    total = tl.sum(counts, 0, keep_dims=True)
    mean = tl.sum(means * counts, 0, keep_dims=True) / tl.maximum(total, 1.0)
    spread = tl.sum(squares + counts * (means - mean) * (means - mean), 0, keep_dims=True)
    spread = tl.where(spread < 0, 0.0, spread)
    inverse_std = 1 / tl.sqrt(spread / tl.maximum(total, 1.0) + tl.full([], eps, real))
    tl.store(result + c, mean, c < channels)
    tl.store(result + channels + c, inverse_std if SETTLES else spread, c < channels)
    tl.store(result + 2 * channels + c, total, c < channels)
    if running_mean is not None:
        rate = (
            tl.full([], momentum, real) if batches is None else 1 / tl.maximum(tl.load(batches), 1).to(real)
        )
        tl.store(running_mean + c, _toward(old_mean, mean, rate), (c < channels) & (total > 0))
        tl.store(running_var + c, _toward(old_var, spread / (total - 1), rate), (c < channels) & (total > 1))


@triton.jit
def _toward(old: tl.tensor, value: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return old.to(value.dtype) * (1 - rate) + value * rate
