"""The passes of batch normalization in Triton.

A program keeps to one block of channels. For sums it takes every `parts`-th tile of rows, from the last, and
otherwise one tile, from the first. So each pass starts on what the one before left in the cache.
"""

from functools import lru_cache
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import MAX_PROGRAMS, blocks, power_of_two
from surefoot._runtime.layout import arithmetic_dtype
from surefoot._runtime.rehearsed import RehearsedKernel
from surefoot.ops._batch_norm.activations_gpu import activate, before_activation
from surefoot.ops._batch_norm.layer import Layer
from surefoot.ops._batch_norm.tables_gpu import add_parts, merge_moments, settle

__all__ = ["gradient_sums", "input_gradient", "merge_moments", "moments", "normalize", "settle"]

# For each pass: the most programs, the vectors that a thread takes from a tile, and its most registers.
_RULES = {
    "moments": (528, 4, 128),
    "normalize": (MAX_PROGRAMS, 2, 128),
    "sums": (396, 4, 168),
    "gradient": (MAX_PROGRAMS, 4, 168),
}


@lru_cache(4096)
def _plan(name: str, shape: torch.Size, itemsize: int) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    """The programs, the scalars (rows, rows of a sample, vectors and parts) and the constants of a pass."""
    programs, depth, registers = _RULES[name]
    channels, pixels = shape[1], shape[2:].numel()
    vector, width = gcd(channels, 16 // itemsize), max(power_of_two(channels, most=64), 16)
    height, columns = 128 * vector * depth // width, blocks(channels, width)
    tiles = max(blocks(shape[0] * pixels, height), 1)
    parts = blocks(tiles, blocks(tiles, max(programs // columns, 1)))
    constants = {"VECTOR": vector, "ROWS": height, "CHANNELS": width, "registers": registers}
    return parts * columns, (shape[0] * pixels, max(pixels, 1), channels // vector, parts), constants


def moments(values: Tensor, count: Tensor | None, batches: Tensor | None) -> Tensor:
    programs, sizes, constants = _plan("moments", values.shape, values.element_size())
    table = values.new_empty((sizes[-1], 3, values.shape[1]), dtype=arithmetic_dtype(values))
    _moments.launch(programs, values, count, table, batches, *sizes, **constants)
    return table


def normalize(
    layer: Layer, residual: Tensor | None, fixed: tuple[Tensor, Tensor] | None, eps: float, output: Tensor
) -> None:
    programs, sizes, constants = _plan("normalize", output.shape, output.element_size())
    tensors = (*layer[:-1], residual, *(fixed or (None, None)), output)
    _normalize.launch(programs, *tensors, *sizes, eps, ACTIVATION=layer.activation, **constants)


def gradient_sums(layer: Layer, gradient: Tensor, kept: Tensor | None, to_residual: Tensor | None) -> Tensor:
    programs, sizes, constants = _plan("sums", gradient.shape, gradient.element_size())
    table = layer.statistics.new_empty((sizes[-1], 2, gradient.shape[1]))
    tensors = (*layer[:-1], gradient, kept, to_residual, table)
    _gradient_sums.launch(programs, *tensors, *sizes, ACTIVATION=layer.activation, **constants)
    return add_parts(table[None])[0]


def input_gradient(layer: Layer, gradient: Tensor, sums: Tensor | None, to_values: Tensor) -> None:
    programs, sizes, constants = _plan("gradient", gradient.shape, gradient.element_size())
    tensors = (*layer[:-1], gradient, sums, to_values)
    _input_gradient.launch(programs, *tensors, *sizes, ACTIVATION=layer.activation, **constants)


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


@RehearsedKernel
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
    tl.store(at, origin + offset, c < channels)
    tl.store(at + channels, tl.sum(squares, 0, keep_dims=True) - total * offset, c < channels)
    tl.store(at + 2 * channels, seen.to(real), c < channels)
    if batches is not None:  # noqa: SIM102 (the first is decided when compiling)
        if (tl.program_id(0) == 0) & (rows > 0):
            tl.store(batches, tl.load(batches) + 1)


@RehearsedKernel
def _normalize(
    values: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, gate: tl.tensor,
    count: tl.tensor, residual: tl.tensor, fixed_mean: tl.tensor, fixed_variance: tl.tensor,
    output: tl.tensor, rows: tl.int64, pixels: tl.int64, vectors: tl.int32, parts: tl.int32, eps: tl.float64,
    ACTIVATION: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = statistics.dtype.element_ty
    channels = vectors * VECTOR
    c, part = _place(channels, CHANNELS)
    row = part * ROWS + tl.arange(0, ROWS)[:, None]
    inside, at = (row < _real_rows(count, rows, pixels)) & (c < channels), row * channels + c
    x = tl.load(values + at, inside)
    if residual is not None:
        addend = tl.load(residual + at, inside)
    scale, shift = _vector(weight, c, channels, 1.0, real), _vector(bias, c, channels, 0.0, real)
    if fixed_mean is None:
        mean = _vector(statistics, c, channels, 0.0, real)
        inverse_std = _vector(statistics + channels, c, channels, 0.0, real)
    else:
        mean = _vector(fixed_mean, c, channels, 0.0, real)
        inverse_std = 1 / tl.sqrt(_vector(fixed_variance, c, channels, 1.0, real) + tl.full([], eps, real))
        tl.store(statistics + c, mean, (c < channels) & (part == 0))
        tl.store(statistics + channels + c, inverse_std, (c < channels) & (part == 0))
        tl.store(statistics + 2 * channels + c, 1.0, (c < channels) & (part == 0))
    x = tl.fma(x.to(real) - mean, scale * inverse_std, shift)
    if residual is not None:
        x += addend.to(real)
    x = _gated(activate(x, ACTIVATION), gate, row, pixels, c, channels, inside)
    if count is not None:
        x = tl.where(inside, x, 0.0)
    tl.store(output + at, x, (row < rows) & (c < channels))


@RehearsedKernel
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


@RehearsedKernel
def _input_gradient(
    values: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, gate: tl.tensor,
    count: tl.tensor, gradient: tl.tensor, sums: tl.tensor, to_values: tl.tensor,
    rows: tl.int64, pixels: tl.int64, vectors: tl.int32, parts: tl.int32,
    ACTIVATION: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = statistics.dtype.element_ty
    channels, real_rows = vectors * VECTOR, _real_rows(count, rows, pixels)
    c, part = _place(channels, CHANNELS)
    mean, shift = _vector(statistics, c, channels, 0.0, real), _vector(bias, c, channels, 0.0, real)
    inverse_std = _vector(statistics + channels, c, channels, 0.0, real)
    scale = _vector(weight, c, channels, 1.0, real) * inverse_std
    if sums is not None:
        share = 1 / tl.maximum(tl.load(statistics + 2 * channels), 1.0)
        level = _vector(sums, c, channels, 0.0, real) * share
        slope = _vector(sums + channels, c, channels, 0.0, real) * inverse_std * share

    row = part * ROWS + tl.arange(0, ROWS)[:, None]
    inside, at = (row < real_rows) & (c < channels), row * channels + c
    centred = tl.load(values + at, inside).to(real) - mean
    inner = _gated(tl.load(gradient + at, inside).to(real), gate, row, pixels, c, channels, inside)
    inner = before_activation(inner, tl.fma(centred, scale, shift), ACTIVATION)
    if sums is not None:
        inner -= tl.fma(centred, slope, level)
    inner *= scale
    if count is not None:
        inner = tl.where(inside, inner, 0.0)
    tl.store(to_values + at, inner, (row < rows) & (c < channels))
