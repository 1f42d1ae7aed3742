"""The passes of batch normalization in Triton.

A program keeps to one block of channels, and takes every `parts`-th tile of rows. Sums go from the last tile
to the first and the other passes from the first, so each starts on what the one before left in the cache.
"""

from functools import lru_cache
from math import gcd
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks, power_of_two
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._batch_norm.activations_gpu import activate, before_activation
from surefoot.ops._batch_norm.layer import Layer

# For each pass: the most programs, the warps of one, and the bytes that a thread takes from a tile.
_RULES = {
    "moments": (528, 4, 64),
    "normalize": (1056, 4, 64),
    "sums": (528, 4, 32),
    "gradient": (1056, 4, 32),
}
_MOST_CHANNELS = 64
_MOST_PARTS = 64  # A longer table is added up by a launch of its own, and not by each program that needs it.
_TABLE_ROWS, _TABLE_CHANNELS = 256, 8


@lru_cache(4096)
def _plan(name: str, shape: tuple[int, ...], itemsize: int) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    """The programs, the scalars (rows, rows of a sample, vectors and parts) and the constants of a pass."""
    programs, warps, thread_bytes = _RULES[name]
    channels, pixels = shape[1], shape[2:].numel()  # type: ignore[attr-defined]
    vector, width = gcd(channels, 16 // itemsize), max(power_of_two(channels, most=_MOST_CHANNELS), 16)
    height, columns = 32 * warps * vector * (thread_bytes // 16) // width, blocks(channels, width)
    tiles = max(blocks(shape[0] * pixels, height), 1)
    parts = blocks(tiles, blocks(tiles, max(programs // columns, 1)))
    constants = {"VECTOR": vector, "ROWS": height, "CHANNELS": width, "warps": warps}
    return parts * columns, (shape[0] * pixels, max(pixels, 1), channels // vector, parts), constants


def moments(values: Tensor, count: Tensor | None, batches: Tensor | None) -> Tensor:
    programs, sizes, constants = _plan("moments", values.shape, values.element_size())
    table = values.new_empty((sizes[-1], 3, values.shape[1]), dtype=arithmetic_dtype(values))
    _moments.launch(programs, values, count, table, batches, *sizes, **constants)
    return table


def merge_moments(table: Tensor) -> Tensor:
    return _merged(table)


def _merged(table: Tensor) -> Tensor:
    parts, kinds, channels = table.shape
    merged = table.new_empty((1, kinds, channels))
    _merge.launch(
        blocks(channels, _TABLE_CHANNELS),
        *(table, merged, channels, parts),
        MOMENTS=kinds == 3,
        ROWS=_TABLE_ROWS,
        CHANNELS=_TABLE_CHANNELS,
        warps=8,
    )
    return merged


def normalize(
    layer: Layer,
    residual: Tensor | None,
    table: Tensor | None,
    running: tuple[Tensor, Tensor, Tensor],
    momentum: float | None,
    eps: float,
    output: Tensor,
) -> None:
    if table is not None and len(table) > _MOST_PARTS:
        table = _merged(table)
    programs, sizes, constants = _plan("normalize", output.shape, output.element_size())
    _normalize.launch(
        programs,
        *(*layer[:-1], residual, table, *running[:2], running[2] if momentum is None else None, output),
        *(*sizes, 0 if table is None else len(table), momentum or 0.0, eps),
        ACTIVATION=layer.activation,
        **constants,
    )


def gradient_sums(layer: Layer, gradient: Tensor, kept: Tensor | None, to_residual: Tensor | None) -> Tensor:
    programs, sizes, constants = _plan("sums", gradient.shape, gradient.element_size())
    table = layer.statistics.new_empty((sizes[-1], 2, gradient.shape[1]))
    tensors = (*layer[:-1], gradient, kept, to_residual, table)
    _gradient_sums.launch(programs, *tensors, *sizes, ACTIVATION=layer.activation, **constants)
    return table


def input_gradient(
    layer: Layer, gradient: Tensor, table: Tensor, training: bool, to_values: Tensor, to_vectors: Tensor
) -> None:
    if len(table) > _MOST_PARTS:
        table = _merged(table)
    programs, sizes, constants = _plan("gradient", gradient.shape, gradient.element_size())
    _input_gradient.launch(
        programs,
        *(*layer[:-1], gradient, table, to_values, to_vectors, *sizes, len(table)),
        TRAINING=training,
        ACTIVATION=layer.activation,
        **constants,
    )


@triton.jit
def _place(channels: tl.tensor, CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's channels, and its part of the rows."""
    columns = (channels + CHANNELS - 1) // CHANNELS
    c = tl.program_id(0) % columns * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return c, (tl.program_id(0) // columns).to(tl.int64)


@triton.jit
def _real_rows(count: tl.tensor, rows: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    if count is not None:
        rows = tl.minimum(tl.minimum(tl.maximum(tl.load(count).to(tl.int64), 0), rows) * pixels, rows)
    return rows


@triton.jit
def _vector(
    source: tl.tensor, c: tl.tensor, channels: tl.tensor, absent: tl.constexpr, real: tl.constexpr
) -> tl.tensor:
    if source is None:
        vector = tl.full(c.shape, absent, real)
    else:
        vector = tl.load(source + c, c < channels, absent).to(real)
    return vector


@triton.jit
def _gated(
    x: tl.tensor, gate: tl.tensor, row: tl.tensor, pixels: tl.tensor, c: tl.tensor, channels: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if gate is not None:
        x *= tl.load(gate + row // pixels * channels + c, inside, 0.0).to(x.dtype)
    return x


@triton.jit
def add_moments(
    table: tl.tensor, parts: tl.tensor, c: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mean, the sum of squared deviations and the number of all values, from those of each part."""
    real: tl.constexpr = table.dtype.element_ty
    offsets, squares = tl.zeros([ROWS, c.shape[1]], real), tl.zeros([ROWS, c.shape[1]], real)
    counts = tl.zeros([ROWS, c.shape[1]], real)
    # Each slot merges its own parts, and then the slots merge: no difference of large squares.
    first = 0
    while first < parts:
        part = first + tl.arange(0, ROWS)[:, None]
        inside, at = (part < parts) & (c < channels), table + part.to(tl.int64) * 3 * channels + c
        step, more = tl.load(at, inside, 0.0) - offsets, tl.load(at + 2 * channels, inside, 0.0)
        share = more / tl.maximum(counts + more, 1.0)
        squares += tl.load(at + channels, inside, 0.0) + step * counts * share * step
        offsets += step * share
        counts += more
        first += ROWS
    total = tl.sum(counts, 0, keep_dims=True)
    mean = tl.sum(offsets * counts, 0, keep_dims=True) / tl.maximum(total, 1.0)
    return mean, tl.sum(squares + counts * (offsets - mean) * (offsets - mean), 0, keep_dims=True), total


@triton.jit
def _add_sums(
    table: tl.tensor, parts: tl.tensor, c: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    real: tl.constexpr = table.dtype.element_ty
    plain, weighted = tl.zeros([ROWS, c.shape[1]], real), tl.zeros([ROWS, c.shape[1]], real)
    first = 0
    while first < parts:
        part = first + tl.arange(0, ROWS)[:, None]
        inside, at = (part < parts) & (c < channels), table + part.to(tl.int64) * 2 * channels + c
        plain += tl.load(at, inside, 0.0)
        weighted += tl.load(at + channels, inside, 0.0)
        first += ROWS
    return tl.sum(plain, 0, keep_dims=True), tl.sum(weighted, 0, keep_dims=True)


@Kernel
def _merge(
    table: tl.tensor, merged: tl.tensor, channels: tl.int32, parts: tl.int32,
    MOMENTS: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    c, _ = _place(channels, CHANNELS)
    if MOMENTS:
        results = add_moments(table, parts, c, channels, ROWS)
    else:
        results = _add_sums(table, parts, c, channels, ROWS)
    for kind in tl.static_range(3 if MOMENTS else 2):
        tl.store(merged + kind * channels + c, results[kind], c < channels)


@Kernel
def _moments(
    values: tl.tensor, count: tl.tensor, table: tl.tensor, batches: tl.tensor,
    rows: tl.int64, pixels: tl.int64, vectors: tl.int32, parts: tl.int32,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = table.dtype.element_ty
    channels, rows = vectors * VECTOR, _real_rows(count, rows, pixels)
    c, part = _place(channels, CHANNELS)
    first = ((rows + ROWS - 1) // ROWS - 1 - part) * ROWS
    # Sums are of differences from one of the part's own values, so a large mean costs no precision.
    origin = tl.load(values + first * channels + c, (c < channels) & (first >= 0), 0.0).to(real)
    sums, squares = tl.zeros([ROWS, CHANNELS], real), tl.zeros([ROWS, CHANNELS], real)
    seen = tl.zeros([], tl.int64)
    while first >= 0:
        row = first + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (c < channels)
        x = tl.where(inside, tl.load(values + row * channels + c, inside).to(real) - origin, 0.0)
        sums += x
        squares += x * x
        seen += tl.minimum(rows - first, ROWS)
        first -= parts * ROWS
    total = tl.sum(sums, 0, keep_dims=True)
    offset, at = total / tl.maximum(seen, 1).to(real), table + part * 3 * channels + c
    spread = tl.sum(squares, 0, keep_dims=True) - total * offset
    tl.store(at, origin + offset, c < channels)
    tl.store(at + channels, tl.where(spread < 0, 0.0, spread), c < channels)
    tl.store(at + 2 * channels, seen.to(real), c < channels)
    if batches is not None:  # noqa: SIM102 (the first is decided when compiling)
        if (tl.program_id(0) == 0) & (rows > 0):
            tl.store(batches, tl.load(batches) + 1)


@triton.jit
def track(running: tl.tensor, value: tl.tensor, rate: tl.tensor, known: tl.tensor) -> None:
    old = tl.load(running, known).to(value.dtype)
    tl.debug_barrier()  # Several threads may hold one channel, and none may read what another has written.
    tl.store(running, old + (value - old) * rate, known)


@Kernel
def _normalize(
    values: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, gate: tl.tensor,
    count: tl.tensor, residual: tl.tensor, table: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor,
    batches: tl.tensor, output: tl.tensor,
    rows: tl.int64, pixels: tl.int64, vectors: tl.int32, parts: tl.int32, table_parts: tl.int32,
    momentum: tl.float64, eps: tl.float64,
    ACTIVATION: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = statistics.dtype.element_ty
    channels, real_rows = vectors * VECTOR, _real_rows(count, rows, pixels)
    c, part = _place(channels, CHANNELS)
    scale, shift = _vector(weight, c, channels, 1.0, real), _vector(bias, c, channels, 0.0, real)
    if table is None:
        mean, variance = (
            _vector(running_mean, c, channels, 0.0, real),
            _vector(running_var, c, channels, 1.0, real),
        )
        total = tl.full(c.shape, 1.0, real)
    else:
        mean, squares, total = add_moments(table, table_parts, c, channels, 1024 // CHANNELS)
        variance = squares / tl.maximum(total, 1.0)
    inverse_std = 1 / tl.sqrt(variance + tl.full([], eps, real))
    if part == 0:
        tl.store(statistics + c, mean, c < channels)
        tl.store(statistics + channels + c, inverse_std, c < channels)
        tl.store(statistics + 2 * channels + c, total, c < channels)
        if table is not None and running_mean is not None:
            rate = tl.full([], momentum, real)
            if batches is not None:
                rate = 1 / tl.maximum(tl.load(batches), 1).to(real)
            track(running_mean + c, mean, rate, (c < channels) & (total > 0))
            track(running_var + c, squares / (total - 1), rate, (c < channels) & (total > 1))
    scale *= inverse_std

    first = part * ROWS
    while first < rows:
        row = first + tl.arange(0, ROWS)[:, None]
        inside, at = (row < real_rows) & (c < channels), row * channels + c
        x = tl.fma(tl.load(values + at, inside).to(real) - mean, scale, shift)
        if residual is not None:
            x += tl.load(residual + at, inside).to(real)
        x = _gated(activate(x, ACTIVATION), gate, row, pixels, c, channels, inside)
        if count is not None:
            x = tl.where(inside, x, 0.0)
        tl.store(output + at, x, (row < rows) & (c < channels))
        first += parts * ROWS


@Kernel
def _gradient_sums(
    values: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, gate: tl.tensor,
    count: tl.tensor, gradient: tl.tensor, kept: tl.tensor, to_residual: tl.tensor, table: tl.tensor,
    rows: tl.int64, pixels: tl.int64, vectors: tl.int32, parts: tl.int32,
    ACTIVATION: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """`kept` is the output of a bare ReLU, or else the residual."""
    real: tl.constexpr = statistics.dtype.element_ty
    channels, real_rows = vectors * VECTOR, _real_rows(count, rows, pixels)
    c, part = _place(channels, CHANNELS)
    mean, shift = _vector(statistics, c, channels, 0.0, real), _vector(bias, c, channels, 0.0, real)
    inverse_std = _vector(statistics + channels, c, channels, 0.0, real)
    scale = _vector(weight, c, channels, 1.0, real) * inverse_std

    plain, weighted = tl.zeros([ROWS, CHANNELS], real), tl.zeros([ROWS, CHANNELS], real)
    first = (((real_rows if kept is None else rows) + ROWS - 1) // ROWS - 1 - part) * ROWS
    while first >= 0:
        row = first + tl.arange(0, ROWS)[:, None]
        inside, at = (row < real_rows) & (c < channels), row * channels + c
        centred = tl.load(values + at, inside, 0.0).to(real) - mean
        inner = _gated(tl.load(gradient + at, inside, 0.0).to(real), gate, row, pixels, c, channels, inside)
        x = tl.fma(centred, scale, shift)
        if kept is not None and ACTIVATION is not None:
            other = tl.load(kept + at, inside, 0.0).to(real)
            x = other if ACTIVATION == "relu" and gate is None else x + other
        inner = before_activation(inner, x, ACTIVATION)
        if to_residual is not None:
            tl.store(to_residual + at, inner, (row < rows) & (c < channels))
        plain += inner
        weighted += inner * centred
        first -= parts * ROWS
    sums = table + part * 2 * channels + c
    tl.store(sums, tl.sum(plain, 0, keep_dims=True), c < channels)
    tl.store(sums + channels, tl.sum(weighted, 0, keep_dims=True) * inverse_std, c < channels)


@Kernel
def _input_gradient(
    values: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, gate: tl.tensor,
    count: tl.tensor, gradient: tl.tensor, table: tl.tensor, to_values: tl.tensor, to_vectors: tl.tensor,
    rows: tl.int64, pixels: tl.int64, vectors: tl.int32, parts: tl.int32, table_parts: tl.int32,
    TRAINING: tl.constexpr, ACTIVATION: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = statistics.dtype.element_ty
    channels, real_rows = vectors * VECTOR, _real_rows(count, rows, pixels)
    c, part = _place(channels, CHANNELS)
    mean, shift = _vector(statistics, c, channels, 0.0, real), _vector(bias, c, channels, 0.0, real)
    inverse_std = _vector(statistics + channels, c, channels, 0.0, real)
    scale = _vector(weight, c, channels, 1.0, real) * inverse_std
    total = tl.maximum(_vector(statistics + 2 * channels, c, channels, 1.0, real), 1.0)
    to_bias, to_weight = _add_sums(table, table_parts, c, channels, 2048 // CHANNELS)
    if part == 0:
        tl.store(to_vectors + c, to_bias, c < channels)
        tl.store(to_vectors + channels + c, to_weight, c < channels)
    level, slope = to_bias / total, to_weight * inverse_std / total

    first = part * ROWS
    while first < rows:
        row = first + tl.arange(0, ROWS)[:, None]
        inside, at = (row < real_rows) & (c < channels), row * channels + c
        centred = tl.load(values + at, inside).to(real) - mean
        inner = _gated(tl.load(gradient + at, inside).to(real), gate, row, pixels, c, channels, inside)
        inner = before_activation(inner, tl.fma(centred, scale, shift), ACTIVATION)
        if TRAINING:
            inner -= tl.fma(centred, slope, level)
        inner *= scale
        if count is not None:
            inner = tl.where(inside, inner, 0.0)
        tl.store(to_values + at, inner, (row < rows) & (c < channels))
        first += parts * ROWS
