"""The passes of a widening convolution and its norm, in Triton. `cpu.py` has the same arithmetic."""

from math import gcd
from typing import Any

import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import blocks, power_of_two
from surefoot._runtime.rehearsed import RehearsedKernel
from surefoot.ops._batch_norm import gpu as norm
from surefoot.ops._batch_norm.layer import Layer
from surefoot.ops._pointwise.gpu import launch, precision, products

_LONGEST_SUM = 8192  # Tensor cores round their sums toward zero, and the variance is a difference of two.


def patches(images: Tensor, size: int, stride: int, padding: tuple[int, int], result: Tensor) -> None:
    count, depth, height, width = result.shape
    _patches.launch(
        count * height * blocks(width, 64),
        *(images, result, *images.shape[2:], height, width, stride, padding[0]),
        SIZE=size,
        CHANNELS=images.shape[1],
        DEPTH=depth,
        LANES=power_of_two(depth, most=2**20),
        PIXELS=64,
    )


def statistics(
    layer: Layer, matrix: Tensor, running: Any, momentum: float | None, eps: float,
    rounded: Tensor, scatter: Tensor, sums: Tensor,
) -> None:  # fmt: skip
    (channels, depth), features = matrix.shape, layer.values
    table, vector = sums.new_empty((blocks(depth, 32), 3, channels)), gcd(depth, 8)
    _project.launch(
        len(table) * blocks(channels, 64),
        *(matrix, products(features, features, 1, _LONGEST_SUM), rounded, scatter, sums, table, running[2]),
        *(features.numel() // depth, channels, depth // vector),
        VECTOR=vector,
        CHANNELS=64,
        STEP=32,
        PRECISION=precision(),
    )
    norm.settle(layer.statistics, table, running, momentum, eps)


def widen(layer: Layer, matrix: Tensor, residual: Tensor | None, output: Tensor) -> None:
    launch(layer, matrix, False, output, addend=residual)


def gradients(
    layer: Layer, gradient: Tensor, inner: Tensor | None, matrix: Tensor, scatter: Tensor, sums: Tensor,
    to_matrix: Tensor, to_vectors: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if layer.activation is None:
        summed: Any = products(gradient, layer.values, 1)
    else:
        summed = launch(layer, matrix, False, inner, gradient=gradient)
    channels, depth = matrix.shape
    factors, offsets = matrix.new_empty((2 * channels + depth, depth)), matrix.new_empty(channels + depth)
    _gradients.launch(
        blocks(channels, 4),
        *(summed, layer.weight, layer.statistics, matrix, scatter, sums),
        *(to_matrix, to_vectors, factors, offsets, channels, depth),
        CHANNELS=4,
        STEP=256,
    )
    return factors, offsets


@RehearsedKernel
def _patches(
    images: tl.tensor, result: tl.tensor, source_height: tl.int32, source_width: tl.int32, height: tl.int32,
    width: tl.int32, stride: tl.int32, padding: tl.int32,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    runs = (width + PIXELS - 1) // PIXELS
    x, line = tl.program_id(0) % runs * PIXELS + tl.arange(0, PIXELS)[:, None], tl.program_id(0) // runs
    lane = tl.arange(0, LANES)[None, :]
    row, along = line % height * stride - padding + lane // (SIZE * CHANNELS), lane % (SIZE * CHANNELS)
    column = (x * stride - padding).to(tl.int64) * CHANNELS + along
    inside = (lane < SIZE * SIZE * CHANNELS) & (row >= 0) & (row < source_height)
    inside &= (column >= 0) & (column < source_width.to(tl.int64) * CHANNELS)
    start = ((line // height).to(tl.int64) * source_height + row) * source_width * CHANNELS
    values = tl.load(images + start + column, inside, 0.0)
    tl.store(result + (line.to(tl.int64) * width + x) * DEPTH + lane, values, (x < width) & (lane < DEPTH))


@RehearsedKernel
def _project(
    matrix: tl.tensor, gram: tl.tensor, rounded: tl.tensor, scatter: tl.tensor, sums: tl.tensor,
    table: tl.tensor, batches: tl.tensor, pixels: tl.int64, channels: tl.int32, vectors: tl.int32,
    VECTOR: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Each part of the table has the mean and a share of the squared deviations. The first has the count."""
    depth = vectors * VECTOR
    parts, own_sums = (depth + STEP - 1) // STEP, gram + depth.to(tl.int64) * depth
    part, c = tl.program_id(0) % parts, tl.program_id(0) // parts * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    j, total = part * STEP + tl.arange(0, STEP)[None, :], tl.maximum(pixels, 1).to(tl.float32)
    own, start = tl.load(own_sums + j, j < depth, 0.0), c.to(tl.int64) * depth
    result, means = tl.zeros([CHANNELS, STEP], tl.float32), tl.zeros([CHANNELS, STEP], tl.float32)
    for done in range(0, depth, STEP):
        k = done + tl.arange(0, STEP)
        weights = tl.load(matrix + start + k[None, :], (c < channels) & (k < depth)[None, :], 0.0)
        weights = weights.to(rounded.dtype.element_ty).to(tl.float32)
        mean = tl.load(own_sums + k, k < depth, 0.0) / total
        products = tl.load(
            gram + k[:, None].to(tl.int64) * depth + j, (k < depth)[:, None] & (j < depth), 0.0
        )
        result = tl.dot(weights, products - mean[:, None] * own, result, input_precision=PRECISION)
        means += weights * mean[None, :]
    inside = (c < channels) & (j < depth)
    weights = tl.load(matrix + start + j, inside, 0.0).to(rounded.dtype.element_ty)
    tl.store(rounded + start + j, weights, inside)
    tl.store(scatter + start + j, result, inside)
    at = table + part.to(tl.int64) * 3 * channels + c
    tl.store(at, tl.sum(means, 1, keep_dims=True), c < channels)
    tl.store(at + channels, tl.sum(result * weights.to(tl.float32), 1, keep_dims=True), c < channels)
    tl.store(at + 2 * channels, tl.where(part == 0, pixels, 0).to(tl.float32), c < channels)
    if tl.program_id(0) < parts:
        tl.store(sums + j, own, j < depth)
    if batches is not None:  # noqa: SIM102 (the first is decided when compiling)
        if (tl.program_id(0) == 0) & (pixels > 0):
            tl.store(batches, tl.load(batches) + 1)


@RehearsedKernel
def _gradients(
    products: tl.tensor, weight: tl.tensor, statistics: tl.tensor, matrix: tl.tensor, scatter: tl.tensor,
    sums: tl.tensor, to_matrix: tl.tensor, to_vectors: tl.tensor, factors: tl.tensor, offsets: tl.tensor,
    channels: tl.int64, depth: tl.int64, CHANNELS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    to_bias = tl.load(products + channels * depth + c, c < channels, 0.0)
    inverse_std = tl.load(statistics + channels + c, c < channels, 0.0)
    total = tl.maximum(tl.load(statistics + 2 * channels), 1.0)
    scale = tl.load(weight + c, c < channels, 0.0).to(tl.float32) * inverse_std
    summed, done = tl.zeros([CHANNELS, STEP], tl.float32), 0
    while done < depth:
        k = done + tl.arange(0, STEP)[None, :]
        inside, at = (c < channels) & (k < depth), c * depth + k
        centred = tl.load(products + at, inside, 0.0) - to_bias * (tl.load(sums + k, k < depth, 0.0) / total)
        summed += centred * tl.load(matrix + at, inside, 0.0).to(tl.float32)
        done += STEP
    to_weight = tl.sum(summed, 1, keep_dims=True) * inverse_std
    slope = scale * inverse_std * to_weight / total
    tl.store(to_vectors + c, to_bias, c < channels)
    tl.store(to_vectors + channels + c, to_weight, c < channels)
    tl.store(offsets + c, -to_bias / total, c < channels)
    done = 0
    while done < depth:
        k = done + tl.arange(0, STEP)[None, :]
        inside, at = (c < channels) & (k < depth), c * depth + k
        mean, weights = tl.load(sums + k, k < depth) / total, tl.load(matrix + at, inside).to(tl.float32)
        centred = tl.load(products + at, inside) - to_bias * mean
        tl.store(to_matrix + at, scale * centred - slope * tl.load(scatter + at, inside), inside)
        tl.store(factors + at, scale * weights, inside)
        tl.store(factors + (channels + depth) * depth + at, -slope * weights, inside)
        tl.store(offsets + channels + k, -mean, (k < depth) & (tl.program_id(0) == 0))
        done += STEP
