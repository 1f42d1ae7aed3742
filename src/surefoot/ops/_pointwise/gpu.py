"""1x1 convolution in Triton. A program keeps to one block of channels, and takes every `parts`-th tile."""

from functools import cache
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import blocks, on_rocm
from surefoot._runtime.rehearsed import RehearsedKernel
from surefoot.ops._batch_norm.activations_gpu import activate, before_activation
from surefoot.ops._batch_norm.layer import Layer
from surefoot.ops._batch_norm.tables_gpu import add_parts
from surefoot.ops._pointwise.cpu import is_heavy, rows

_MULTIPROCESSORS = 132
_CONSTANTS = ("CHUNKS", "PIXELS", "CHANNELS", "STEP", "STAGES", "warps", "registers")


def precision() -> str:
    """Of float32 products."""
    return "ieee" if on_rocm() else "tf32x3"


@cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda" or on_rocm():
        return 64 * 1024
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def _tile(depth: int, channels: int, maps: int, sums: int, like: Tensor) -> tuple[int, ...]:
    """`_CONSTANTS`, and the programs that a multiprocessor holds. Besides the features, a tile reads `maps`.

    `sums` is 1 for a norm's table, and 2 for the products. With `CHUNKS` the weights stay in shared memory.
    """
    step, width = 32 if depth <= 32 else 64, 32 if channels <= 32 else 64
    chunks, pixels = blocks(depth, step), 128 if step == width == 32 else 64
    if like.element_size() > 2:
        return int(depth <= step), 64, width, step, 2, 4, 255, 2
    if pixels == 128 and sums == 2:
        return 1, 64, 32, 32, 4, 4, 128, 4
    # Two programs to a multiprocessor if they fit. A lone one is worth it only with further maps to read.
    for stages, kilobytes in [(3, 110), (2, 110), *([(3, 200)] if maps and not sums and chunks <= 4 else [])]:
        shared = 2 * (chunks * step * (width + stages * pixels) + (1 + (stages - 1) * maps) * pixels * width)
        if shared <= min(kilobytes * 1024, _shared_bytes(like.device) - 16384):
            resident = min(220 * 1024 // shared, 4 if not sums else 2 if sums * chunks > 2 else 3)
            return chunks, pixels, width, step, stages, 4, min(512 // resident & ~7, 255), resident
    is_wide = channels >= 256 and not sums and not on_rocm()
    return 0, 128 if is_wide else 64, width, 64, 3, 4, 168, 3


def _products_tile(left: int, right: int, itemsize: int) -> tuple[int, int, int, int, int]:
    """Its two sides, the pixels of a step, the stages and the programs."""
    if min(left, right) > 128 and itemsize == 2 and not on_rocm():
        return 128, 128, 64, 3, 264
    if right <= 32:
        return 64, 32, 256 // itemsize, 3, 396
    return 64, 64, 128 // itemsize, 3 if on_rocm() else 4, 264


def multiply(
    features: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    addend: Tensor | None,
    transposed: bool,
    result: Tensor,
    opened: Tensor | None = None,
    batches: Tensor | None = None,
) -> Tensor | None:
    """Given a batch norm's count of `batches`, it may do that norm's first pass, and return the table."""
    if matrix.ndim == 2 and bias is addend is opened is None and is_heavy(features, result.shape[1]):
        torch.mm(rows(features), (matrix if transposed else matrix.T).to(features.dtype), out=rows(result))
        return None
    layer = Layer(features, None, bias, None, None, None, None)  # type: ignore[arg-type]
    return launch(layer, matrix, transposed, result, addend=addend, opened=opened, batches=batches)


def launch(
    layer: Layer,
    matrix: Tensor,
    transposed: bool,
    result: Tensor | None,
    *,
    addend: Tensor | None = None,
    opened: Tensor | None = None,
    gradient: Tensor | None = None,
    batches: Tensor | None = None,
) -> Tensor | None:
    """`layer` of the product, plus `addend`, where `opened` is positive. `batches` asks for a table.

    With the `gradient` of that, the result is the gradient from before the activation, and it returns what
    `products` gives for that and the features. `result` may then be None.
    """
    features, groups = layer.values, len(matrix) if matrix.ndim == 3 else 1
    depth, channels = features.shape[1], matrix.shape[-1 if transposed else -2]
    maps, sums = (
        sum(each is not None for each in (addend, opened, gradient)),
        2 * (gradient is not None) + (batches is not None),
    )
    *values, resident = _tile(depth, channels, maps, sums, features)
    constants: dict[str, Any] = dict(zip(_CONSTANTS, values, strict=True))
    pixels, runs = features.numel() // depth // max(groups, 1), blocks(channels, constants["CHANNELS"])
    parts = tiles = max(blocks(pixels, constants["PIXELS"]), 1)
    if constants["CHUNKS"] or batches is not None:
        parts = blocks(tiles, blocks(tiles, max(_MULTIPROCESSORS * resident // runs // max(groups, 1), 1)))
    table = shares = None
    if batches is not None:
        table = features.new_empty((parts, 3, channels), dtype=torch.float32)
    if gradient is not None and constants["CHUNKS"]:
        shares = features.new_empty((1, parts, channels * (depth + 1)), dtype=torch.float32)
    elif gradient is not None and result is None:
        result = torch.empty_like(gradient)
    if not constants["CHUNKS"] and features.element_size() == 2:
        matrix = matrix.to(features.dtype)  # Each tile reads it anew.
    vector, depth_vector = gcd(channels, 8), gcd(depth, 8)
    _multiply.launch(
        groups * parts * runs,
        *(*layer[:4], matrix, addend, opened, gradient, result, table, batches, shares),
        *(pixels, parts, channels // vector, depth // depth_vector, int(getattr(layer.bias, "ndim", 0) == 2)),
        TRANSPOSED=transposed,
        ACTIVATION=layer.activation,
        VECTOR=vector,
        DEPTH_VECTOR=depth_vector,
        PRECISION=precision(),
        **constants,
    )
    if gradient is None or result is shares:
        return table
    return products(result, features, 1) if shares is None else add_parts(shares)  # type: ignore[arg-type]


def weight_gradients(gradient: Tensor, features: Tensor, groups: int, has_bias: bool) -> Tensor:
    if groups == 1 and not has_bias and is_heavy(features, gradient.shape[1]) and not on_rocm():
        return torch.mm(rows(gradient).T, rows(features), out_dtype=torch.float32).view(1, -1)
    sums = products(gradient, features, groups)
    return sums if has_bias else sums[:, : -gradient.shape[1]].contiguous()


def products(left: Tensor, right: Tensor, groups: int, longest: int = 2**30) -> Tensor:
    """A row for each group of images. Over its pixels: `left.T @ right`, and then the sums of `left`.

    No program adds up more than `longest` pixels.
    """
    first, second, pixels = left.shape[1], right.shape[1], left.numel() // left.shape[1] // groups
    height, width, step, stages, programs = _products_tile(first, second, left.element_size())
    tiles, vectors = blocks(first, height) * blocks(second, width), (gcd(first, 8), gcd(second, 8))
    span = max(blocks(min(blocks(pixels, max(programs // tiles // groups, 1)), longest), step), 4) * step
    parts = max(blocks(pixels, span), 1)
    table = left.new_empty((groups, parts, first * (second + 1)), dtype=torch.float32)
    _products.launch(
        groups * parts * tiles,
        *(left, right, table, pixels, span, parts, first // vectors[0], second // vectors[1]),
        LEFT_VECTOR=vectors[0],
        RIGHT_VECTOR=vectors[1],
        HEIGHT=height,
        WIDTH=width,
        STEP=step,
        STAGES=stages,
        PRECISION=precision(),
    )
    return add_parts(table)


@triton.jit
def _weights(
    matrix: tl.tensor,
    k: tl.tensor,
    c: tl.tensor,
    channels: tl.tensor,
    depth: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    at = (k.to(tl.int64) * channels + c) if TRANSPOSED else (c.to(tl.int64) * depth + k)
    return tl.load(matrix + at, (c < channels) & (k < depth), 0.0)


@triton.jit
def _affine(
    weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, c: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    scale, shift = tl.full(c.shape, 1.0, tl.float32), tl.load(bias + c, c < channels, 0.0).to(tl.float32)
    if statistics is not None:
        scale = tl.load(weight + c, c < channels, 0.0) * tl.load(statistics + channels + c, c < channels, 0.0)
        shift -= tl.load(statistics + c, c < channels, 0.0) * scale
    return scale, shift


@triton.jit
def _by_thread(x: tl.tensor) -> tl.tensor:
    """A tensor core leaves rows 8 apart with one thread, so adding those needs no other."""
    return tl.sum(x.reshape(x.shape[0] // 64, 4, 2, 8, x.shape[1]), 2).sum(0)


@RehearsedKernel
def _multiply(
    features: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, matrix: tl.tensor,
    addend: tl.tensor, opened: tl.tensor, gradient: tl.tensor, result: tl.tensor, table: tl.tensor,
    batches: tl.tensor, shares: tl.tensor,
    pixels: tl.int64, parts: tl.int32, vectors: tl.int32, depth_vectors: tl.int32, bias_per_group: tl.int32,
    TRANSPOSED: tl.constexpr, ACTIVATION: tl.constexpr, VECTOR: tl.constexpr, DEPTH_VECTOR: tl.constexpr,
    CHUNKS: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr,
    STAGES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """`pixels` are those of a group of images, which has a matrix of its own."""
    half: tl.constexpr = features.dtype.element_ty
    channels, depth = vectors * VECTOR, depth_vectors * DEPTH_VECTOR
    runs, k = (channels + CHANNELS - 1) // CHANNELS, tl.arange(0, STEP)
    own, part = tl.program_id(0) % runs * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(0) // runs % parts
    c, group = own[None, :], (tl.program_id(0) // runs // parts).to(tl.int64)
    matrix += group * channels * depth
    held: tl.tuple = ()
    totals: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        held += (_weights(matrix, chunk * STEP + k[:, None], c, channels, depth, TRANSPOSED).to(half),)
        if shares is not None:
            totals += (tl.zeros([CHANNELS, STEP], tl.float32),)
    if bias is not None:
        bias += group * bias_per_group * channels
    if CHUNKS and bias is not None:
        scale, shift = _affine(weight, bias, statistics, c, channels)
    sums, squares, seen = tl.zeros([4, 8, CHANNELS], tl.float32), tl.zeros([4, 8, CHANNELS], tl.float32), 0.0

    line = tl.arange(0, PIXELS)[:, None]
    turns = 1  # With no loop left, the largest tile fits in the registers.
    if CHUNKS or table is not None:
        turns = (((pixels + PIXELS - 1) // PIXELS).to(tl.int32) - part + parts - 1) // parts
    for turn in tl.range(0, turns, num_stages=STAGES if CHUNKS else 1):
        first = (part + turn * parts).to(tl.int64) * PIXELS
        length, start = tl.minimum(pixels - first, PIXELS).to(tl.int32), group * pixels + first
        source, x = (
            features + start * depth + (line * depth + k[None, :]),
            tl.zeros([PIXELS, CHANNELS], tl.float32),
        )
        inputs: tl.tuple = ()
        for chunk in tl.static_range(CHUNKS):
            inputs += (
                tl.load(source + chunk * STEP, (line < length) & (k < depth - chunk * STEP)[None, :], 0.0),
            )
            x = tl.dot(inputs[chunk], held[chunk], x, input_precision=PRECISION)
        if not CHUNKS:
            for done in tl.range(0, depth, STEP, num_stages=STAGES):
                a = tl.load(source + done, (line < length) & (k < depth - done)[None, :], 0.0)
                b = _weights(matrix, done + k[:, None], c, channels, depth, TRANSPOSED)
                x = tl.dot(a, b.to(half), x, input_precision=PRECISION)

        inside, at = (line < length) & (c < channels), start * channels + (line * channels + c)
        if bias is not None:
            if not CHUNKS:
                scale, shift = _affine(weight, bias, statistics, c, channels)
            x = x * scale + shift
        if addend is not None:
            x += tl.load(addend + at, inside).to(tl.float32)
        if gradient is None:
            x = activate(x, ACTIVATION).to(half)
        else:
            x = before_activation(tl.load(gradient + at, inside, 0.0).to(tl.float32), x, ACTIVATION).to(half)
        if opened is not None:
            x = tl.where(tl.load(opened + at, inside) <= 0, tl.zeros_like(x), x)
        if result is not None:
            tl.store(result + at, x, inside)
        if table is not None:
            sums += _by_thread(x.to(tl.float32))
            squares += _by_thread(x.to(tl.float32) * x.to(tl.float32))
            seen += length.to(tl.float32)
        if shares is not None:
            sums += _by_thread(x.to(tl.float32))
            updated: tl.tuple = ()
            for chunk in tl.static_range(CHUNKS):
                updated += (tl.dot(x.T, inputs[chunk], totals[chunk], input_precision=PRECISION),)
            totals = updated

    total = tl.sum(tl.sum(sums, 1), 0)
    if table is not None:
        table += part.to(tl.int64) * 3 * channels + own
        tl.store(table, total / seen, own < channels)
        tl.store(table + channels, tl.sum(tl.sum(squares, 1), 0) - total * (total / seen), own < channels)
        tl.store(table + 2 * channels, seen, own < channels)
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)
    if shares is not None:
        shares += part.to(tl.int64) * channels * (depth + 1)
        for chunk in tl.static_range(CHUNKS):
            j = chunk * STEP + k[None, :]
            tl.store(
                shares + own[:, None] * depth + j, totals[chunk], (own < channels)[:, None] & (j < depth)
            )
        tl.store(shares + channels * depth + own, total, own < channels)


@RehearsedKernel
def _products(
    left: tl.tensor, right: tl.tensor, table: tl.tensor, pixels: tl.int64, span: tl.int64, parts: tl.int32,
    left_vectors: tl.int32, right_vectors: tl.int32,
    LEFT_VECTOR: tl.constexpr, RIGHT_VECTOR: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    STEP: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    first, second = left_vectors * LEFT_VECTOR, right_vectors * RIGHT_VECTOR
    down, across = (first + HEIGHT - 1) // HEIGHT, (second + WIDTH - 1) // WIDTH
    i = tl.program_id(0) // across % down * HEIGHT + tl.arange(0, HEIGHT)
    j, part = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH), tl.program_id(0) // across // down
    row, start = tl.arange(0, STEP)[:, None], part % parts * span
    left += (part // parts * pixels + start + row) * first + i[None, :]
    right += (part // parts * pixels + start + row) * second + j[None, :]
    length = tl.minimum(pixels - start, span).to(tl.int32)
    total, sums = tl.zeros([HEIGHT, WIDTH], tl.float32), tl.zeros([HEIGHT, 16], tl.float32)
    ones = tl.full([STEP, 16], 1.0, tl.float32).to(left.dtype.element_ty)
    for done in tl.range(0, length, STEP, num_stages=STAGES):
        a = tl.load(left, (row < length - done) & (i < first)[None, :], 0.0)
        b = tl.load(right, (row < length - done) & (j < second)[None, :], 0.0)
        total = tl.dot(a.T, b, total, input_precision=PRECISION)
        sums = tl.dot(a.T, ones, sums, input_precision=PRECISION)
        left += STEP * first
        right += STEP * second
    table += part.to(tl.int64) * first * (second + 1)
    inside = (i < first)[:, None] & (j < second)[None, :]
    tl.store(table + i[:, None].to(tl.int64) * second + j[None, :], total, inside)
    if tl.program_id(0) % across == 0:
        tl.store(table + first.to(tl.int64) * second + i, tl.sum(sums, 1) / 16, i < first)
