"""Channels-last depthwise convolution in Triton. A program takes a run of columns and channels in a row."""

from math import gcd

import torch
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._depthwise import blocks_gpu

_CHANNELS = 32
_COLUMNS = 32
_WEIGHT_COLUMNS = 8  # One for each thread, as it keeps a sum for every tap of a kernel row.
_WEIGHT_PROGRAMS = 8192


def convolve(
    features: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    dilation: int,
    output: Tensor,
    batches: Tensor | None = None,
) -> Tensor | None:
    if blocks_gpu.suits(features, weight, stride, dilation):
        return blocks_gpu.convolve(features, weight, stride, padding, dilation, output, batches)
    _launch_convolve(features, weight, output, (stride, -padding, dilation), spacing=1)
    return None


def convolve_backward(
    features: Tensor,
    weight: Tensor,
    gradient: Tensor,
    stride: int,
    padding: int,
    dilation: int,
    to_features: Tensor,
) -> Tensor:
    if blocks_gpu.suits(features, weight, stride, dilation):
        return blocks_gpu.convolve_backward(
            features, weight, gradient, stride, padding, dilation, to_features
        )
    _launch_convolve(gradient, weight, to_features, (1, padding, -dilation), spacing=stride)

    images, channels, height, width = gradient.shape
    size, vector = weight.shape[-1], _vector_width(features)
    programs_a_band = size * blocks(channels, _CHANNELS)
    band_lines = blocks(images * height * programs_a_band, _WEIGHT_PROGRAMS)
    bands = blocks(images * height, band_lines)
    sums = features.new_empty((bands, size * size, channels), dtype=arithmetic_dtype(features))
    _weight_gradient.launch(
        bands * programs_a_band,
        *(features, gradient, sums, channels // vector, *features.shape[2:], height, width),
        *(stride, -padding, dilation, images * height, band_lines),
        SIZE=size,
        VECTOR=vector,
        COLUMNS=_WEIGHT_COLUMNS,
        CHANNELS=_CHANNELS,
        warps=1,
    )
    return sums.sum(0).T.reshape(weight.shape)


def _vector_width(maps: Tensor) -> int:
    """How many channels one aligned load can take."""
    return gcd(maps.shape[1], 16 // maps.element_size())


def _launch_convolve(
    source: Tensor, weight: Tensor, result: Tensor, walk: tuple[int, int, int], spacing: int
) -> None:
    images, channels, height, width = result.shape
    taps = weight.flatten(1).T.to(arithmetic_dtype(source), memory_format=torch.contiguous_format, copy=True)
    vector = _vector_width(source)
    _convolve.launch(
        images * height * blocks(width, _COLUMNS) * blocks(channels, _CHANNELS),
        *(source, taps, result, channels // vector, *source.shape[2:], height, width, *walk),
        SIZE=weight.shape[-1],
        SPACING=spacing,
        VECTOR=vector,
        COLUMNS=_COLUMNS,
        CHANNELS=_CHANNELS,
        warps=1,
        registers=128,
    )


@Kernel
def _convolve(
    source: tl.tensor, taps: tl.tensor, result: tl.tensor, vectors: tl.int32, source_height: tl.int32,
    source_width: tl.int32, height: tl.int32, width: tl.int32, stride: tl.int32, start: tl.int32,
    tap_step: tl.int32,
    SIZE: tl.constexpr, SPACING: tl.constexpr, VECTOR: tl.constexpr, COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Tap `i` of pixel `p` reads `(p * stride + start + i * tap_step) / SPACING`, where that is whole."""
    channels = vectors * VECTOR
    channel_blocks, column_blocks = (channels + CHANNELS - 1) // CHANNELS, (width + COLUMNS - 1) // COLUMNS
    c = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    x = tl.program_id(0) // channel_blocks % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    line = tl.program_id(0) // channel_blocks // column_blocks
    first_line = (line // height).to(tl.int64) * source_height

    total = tl.zeros([COLUMNS, CHANNELS], taps.dtype.element_ty)
    i = 0
    while i < SIZE:
        row = line % height * stride + start + i * tap_step
        if (row >= 0) & (row < source_height * SPACING) & (row % SPACING == 0):
            origin = source + (first_line + row // SPACING) * source_width * channels + c
            for j in tl.static_range(SIZE):
                column = x * stride + start + j * tap_step
                inside = (column >= 0) & (column < source_width * SPACING) & (column % SPACING == 0)
                values = tl.load(
                    origin + (column // SPACING).to(tl.int64) * channels, inside & (c < channels), 0.0
                )
                # At the full shape, the taps are loaded by the threads that use them.
                tap = tl.load(
                    taps + (i * SIZE + j) * channels + tl.broadcast_to(c, total.shape), c < channels, 0.0
                )
                total += values.to(total.dtype) * tap
        i += 1
    tl.store(result + (line.to(tl.int64) * width + x) * channels + c, total, (x < width) & (c < channels))


@Kernel
def _weight_gradient(
    features: tl.tensor, gradient: tl.tensor, sums: tl.tensor, vectors: tl.int32, source_height: tl.int32,
    source_width: tl.int32, height: tl.int32, width: tl.int32, stride: tl.int32, start: tl.int32,
    tap_step: tl.int32, lines: tl.int64, band_lines: tl.int64,
    SIZE: tl.constexpr, VECTOR: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """One kernel row's share from one band of lines. Adding the bands afterwards keeps the order fixed."""
    real: tl.constexpr = sums.dtype.element_ty
    channels = vectors * VECTOR
    channel_blocks = (channels + CHANNELS - 1) // CHANNELS
    c = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    i = tl.program_id(0) // channel_blocks % SIZE
    band = (tl.program_id(0) // channel_blocks // SIZE).to(tl.int64)

    totals: tl.tuple = ()
    for _tap in tl.static_range(SIZE):
        totals += (tl.zeros([COLUMNS, CHANNELS], real),)
    line = band * band_lines
    while line < tl.minimum((band + 1) * band_lines, lines):
        row = line % height * stride + start + i * tap_step
        origin = features + (line // height * source_height + row) * source_width * channels + c
        first = tl.where((row >= 0) & (row < source_height), 0, width)
        while first < width:
            x = first + tl.arange(0, COLUMNS)[:, None]
            wanted = (x < width) & (c < channels)
            incoming = tl.load(gradient + (line * width + x) * channels + c, wanted, 0.0).to(real)
            updated: tl.tuple = ()
            for j in tl.static_range(SIZE):
                column = x * stride + start + j * tap_step
                inside = wanted & (column >= 0) & (column < source_width)
                values = tl.load(origin + column.to(tl.int64) * channels, inside, 0.0)
                updated += (totals[j] + values.to(real) * incoming,)
            totals = updated
            first += COLUMNS
        line += 1
    for j in tl.static_range(SIZE):
        place = ((band * SIZE + i) * SIZE + j) * channels + c
        tl.store(sums + place, tl.sum(totals[j], 0, keep_dims=True), c < channels)
