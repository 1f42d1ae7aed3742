"""3x3 and 5x5 depthwise convolution in Triton, with the taps in registers.

A thread takes a few channels of a block of pixels that lie one dilation apart. They share most of their
inputs, so it loads each of those once. A program keeps to one run of channels, and takes every `parts`-th set
of blocks.
"""

from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import blocks
from surefoot._runtime.rehearsed import RehearsedKernel, is_rehearsing
from surefoot.ops._batch_norm.tables_gpu import add_parts

# By kernel size, stride and whether it is backward: a block's rows and columns, a thread's channels, the most
# programs, and the most registers.
_RULES = {
    (3, 1, False): (4, 2, 4, 528, 128),
    (3, 2, False): (2, 2, 4, 528, 128),
    (5, 1, False): (4, 4, 2, 264, 255),
    (5, 2, False): (2, 2, 2, 396, 168),
    (3, 1, True): (4, 2, 2, 528, 128),
    (3, 2, True): (4, 4, 2, 528, 128),
    (5, 1, True): (4, 2, 2, 264, 255),
    (5, 2, True): (4, 4, 2, 264, 255),
}
_WARPS, _RUN = 4, 32


def suits(features: Tensor, weight: Tensor, stride: int, dilation: int) -> bool:
    is_listed = (weight.shape[-1], stride, False) in _RULES and (stride == 1 or dilation == 1)
    return is_listed and features.dtype != torch.float64 and dilation < 2**20


def _plan(result: Tensor, key: tuple[int, int, bool], dilation: int, lead: int) -> tuple[Any, ...]:
    """The programs, the scalars and the constants that cover `result` and `lead` pixels before it."""
    (images, channels, height, width), (rows, columns, vector, programs, registers) = (
        result.shape,
        _RULES[key],
    )
    vector = gcd(channels, vector, 16 // result.element_size())
    run = 16 if channels <= 16 else _RUN
    down, across = (
        min(blocks(side, each * dilation) * dilation, side)
        for side, each in ((height + lead, rows), (width + lead, columns))
    )
    slots, runs = 32 * _WARPS * vector // run, blocks(channels, run)
    sets = blocks(images * down * across, slots)
    parts = blocks(sets, blocks(sets, max(programs // runs, 1)))
    constants = {"SIZE": key[0], "STRIDE": key[1], "ROWS": rows, "COLUMNS": columns, "VECTOR": vector}
    constants |= {"SLOTS": slots, "CHANNELS": run, "warps": _WARPS, "registers": registers}
    return parts * runs, (channels // vector, height, width, images, down, across, dilation, parts), constants


def convolve(
    features: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    dilation: int,
    output: Tensor,
    batches: Tensor | None,
) -> Tensor | None:
    """Given a batch norm's count of `batches`, it also does that norm's first pass, and returns the table."""
    programs, sizes, constants = _plan(output, (weight.shape[-1], stride, False), dilation, 0)
    table = (
        output.new_empty((sizes[-1], 3, output.shape[1]), dtype=torch.float32)
        if batches is not None
        else None
    )
    tensors = (features, weight.contiguous(), output, table, batches)
    _forward.launch(programs, *tensors, *sizes, *features.shape[2:], padding, **constants)
    if is_rehearsing(features):  # No kernel takes longer to compile, so it starts now. Nothing is written.
        convolve_backward(features, weight, output, stride, padding, dilation, features)
    return table


def convolve_backward(
    features: Tensor,
    weight: Tensor,
    gradient: Tensor,
    stride: int,
    padding: int,
    dilation: int,
    to_features: Tensor,
) -> Tensor:
    """Returns the weight's gradient, in float32."""
    programs, sizes, constants = _plan(features, (weight.shape[-1], stride, True), dilation, padding % stride)
    table = features.new_empty((sizes[-1], *weight.shape), dtype=torch.float32)
    tensors = (features, weight.contiguous(), gradient, to_features, table)
    _backward.launch(programs, *tensors, *sizes, *gradient.shape[2:], padding, **constants)
    return add_parts(table[None])[0]


@triton.jit
def _taps(weight: tl.tensor, c: tl.tensor, channels: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight + c * TAPS + tap, c < channels, 0.0).to(tl.float32),)
    return taps


@triton.jit
def _corner(
    first: tl.tensor, down: tl.tensor, across: tl.tensor, dilation: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The image, row and column of the first pixel of each block in a set. Unsigned division is cheaper."""
    block = (first + tl.arange(0, SLOTS)[:, None]).to(tl.uint32)
    line, step = block // across.to(tl.uint32), dilation.to(tl.uint32)
    image = line // down.to(tl.uint32)
    y, x = line - image * down.to(tl.uint32), block - line * across.to(tl.uint32)
    y, x = y + y // step * step * (ROWS - 1), x + x // step * step * (COLUMNS - 1)
    return image.to(tl.int64), y.to(tl.int32), x.to(tl.int32)


@triton.jit
def _line(
    origin: tl.tensor, wanted: tl.tensor, y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor,
    channels: tl.tensor, dilation: tl.tensor, ROW: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`COUNT` pixels from the `ROW`-th row of a block. `origin` is its first pixel, which may lie outside."""
    wanted &= (y + ROW * dilation).to(tl.uint32) < height.to(tl.uint32)
    step = dilation.to(tl.int64) * channels
    origin += ROW * step * width
    values: tl.tuple = ()
    for column in tl.static_range(COUNT):
        inside = wanted & ((x + column * dilation).to(tl.uint32) < width.to(tl.uint32))
        values += (tl.load(origin + column * step, inside, 0.0).to(tl.float32),)
    return values


@RehearsedKernel
def _forward(
    features: tl.tensor, weight: tl.tensor, output: tl.tensor, table: tl.tensor, batches: tl.tensor,
    vectors: tl.int32, height: tl.int32, width: tl.int32, images: tl.int32, down: tl.int32, across: tl.int32,
    dilation: tl.int32, parts: tl.int32, source_height: tl.int32, source_width: tl.int32, padding: tl.int32,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
    SLOTS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    channels = vectors * VECTOR
    runs = (channels + CHANNELS - 1) // CHANNELS
    c, part = tl.program_id(0) % runs * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.program_id(0) // runs
    taps, zeros = _taps(weight, c, channels, SIZE * SIZE), tl.zeros([SLOTS, CHANNELS], tl.float32)
    sums, squares, seen = zeros, tl.zeros([SLOTS, CHANNELS], tl.float32), tl.zeros([SLOTS, 1], tl.int32)
    step = dilation.to(tl.int64) * channels

    first = part * SLOTS
    while first < images * down * across:
        image, y, x = _corner(first, down, across, dilation, ROWS, COLUMNS, SLOTS)
        top, left, wanted = y * STRIDE - padding, x * STRIDE - padding, (image < images) & (c < channels)
        origin = features + ((image * source_height + top) * source_width + left) * channels + c
        lines: tl.tuple = ()
        for row in tl.static_range((ROWS - 1) * STRIDE + SIZE):
            lines += _line(
                origin, wanted, top, left, source_height, source_width, channels, dilation,
                row, (COLUMNS - 1) * STRIDE + SIZE,
            )  # fmt: skip
        target = output + ((image * height + y) * width + x) * channels + c
        for row in tl.static_range(ROWS):
            for column in tl.static_range(COLUMNS):
                total = zeros
                for i in tl.static_range(SIZE):
                    for j in tl.static_range(SIZE):
                        value = lines[
                            (row * STRIDE + i) * ((COLUMNS - 1) * STRIDE + SIZE) + column * STRIDE + j
                        ]
                        total = tl.fma(value, taps[i * SIZE + j], total)
                inside = (image < images) & (y + row * dilation < height) & (x + column * dilation < width)
                rounded = total.to(output.dtype.element_ty)
                tl.store(target + row * step * width + column * step, rounded, inside & (c < channels))
                if table is not None:
                    total = tl.where(inside, rounded.to(tl.float32), 0.0)
                    sums += total
                    squares += total * total
                    seen += inside.to(tl.int32)
        first += parts * SLOTS

    if table is not None:
        count, whole = tl.sum(seen).to(tl.float32), tl.sum(sums, 0, keep_dims=True)
        mean, at = whole / tl.maximum(count, 1.0), table + part.to(tl.int64) * 3 * channels + c
        spread = tl.sum(squares, 0, keep_dims=True) - whole * mean
        tl.store(at, mean, c < channels)
        tl.store(at + channels, spread, c < channels)
        tl.store(at + 2 * channels, count, c < channels)
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)


@RehearsedKernel
def _backward(
    features: tl.tensor, weight: tl.tensor, gradient: tl.tensor, to_features: tl.tensor, table: tl.tensor,
    vectors: tl.int32, height: tl.int32, width: tl.int32, images: tl.int32, down: tl.int32, across: tl.int32,
    dilation: tl.int32, parts: tl.int32, source_height: tl.int32, source_width: tl.int32, padding: tl.int32,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
    SLOTS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Blocks are of the features. Each meeting of a pixel, a tap and a gradient serves both results."""
    channels = vectors * VECTOR
    runs = (channels + CHANNELS - 1) // CHANNELS
    c, part = tl.program_id(0) % runs * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.program_id(0) // runs
    taps, step = _taps(weight, c, channels, SIZE * SIZE), dilation.to(tl.int64) * channels
    BEFORE: tl.constexpr = (SIZE - 1) // STRIDE
    WIDE: tl.constexpr = BEFORE + (COLUMNS - 1) // STRIDE + 1
    sums: tl.tuple = ()
    for _tap in tl.static_range(SIZE * SIZE):
        sums += (tl.zeros([SLOTS, CHANNELS], tl.float32),)

    first = part * SLOTS
    while first < images * down * across:
        image, y, x = _corner(first, down, across, dilation, ROWS, COLUMNS, SLOTS)
        y, x = y - padding % STRIDE, x - padding % STRIDE  # So that a block starts under the first tap.
        top, left = (y + padding) // STRIDE - BEFORE * dilation, (x + padding) // STRIDE - BEFORE * dilation
        wanted, at = (image < images) & (c < channels), ((image * height + y) * width + x) * channels + c
        origin = gradient + ((image * source_height + top) * source_width + left) * channels + c
        lines: tl.tuple = ()
        own: tl.tuple = ()
        for row in tl.static_range(BEFORE + (ROWS - 1) // STRIDE + 1):
            lines += _line(
                origin, wanted, top, left, source_height, source_width, channels, dilation, row, WIDE
            )
        for row in tl.static_range(ROWS):
            own += _line(features + at, wanted, y, x, height, width, channels, dilation, row, COLUMNS)
        for row in tl.static_range(ROWS):
            for column in tl.static_range(COLUMNS):
                total = tl.zeros([SLOTS, CHANNELS], tl.float32)
                updated: tl.tuple = ()
                for i in tl.static_range(SIZE):
                    for j in tl.static_range(SIZE):
                        summed = sums[i * SIZE + j]
                        if (row + i) % STRIDE == 0 and (column + j) % STRIDE == 0:
                            value = lines[
                                (BEFORE + (row - i) // STRIDE) * WIDE + BEFORE + (column - j) // STRIDE
                            ]
                            total = tl.fma(value, taps[i * SIZE + j], total)
                            summed = tl.fma(value, own[row * COLUMNS + column], summed)
                        updated += (summed,)
                sums = updated
                inside = wanted & ((y + row * dilation).to(tl.uint32) < height.to(tl.uint32))
                inside &= (x + column * dilation).to(tl.uint32) < width.to(tl.uint32)
                tl.store(to_features + at + row * step * width + column * step, total, inside)
        first += parts * SLOTS

    shares = table + (part.to(tl.int64) * channels + c) * (SIZE * SIZE)
    for tap in tl.static_range(SIZE * SIZE):
        tl.store(shares + tap, tl.sum(sums[tap], 0, keep_dims=True), c < channels)
