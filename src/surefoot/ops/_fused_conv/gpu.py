"""Channels-last convolutions in Triton that end in a bias, a residual and an activation.

Only the number of channels decides which variant runs, so a new size of image compiles nothing.
"""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._fused_conv import ACTIVATIONS

_RELU, _RELU6, _HARDSWISH, _SILU = (
    tl.constexpr(ACTIVATIONS.index(name)) for name in ("relu", "relu6", "hardswish", "silu")
)


def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    geometry: tuple[int, int, int],
    activation: int,
    output: Tensor,
) -> None:
    (images, channels, height, width), (_, depth, side, _) = output.shape, weight.shape
    vector, (stride, _, dilation) = _vector_width(channels, output), geometry
    tensors = (features, weight, bias, output if residual is None else residual, output)
    sizes = (channels // vector, *features.shape[2:], height, width, *geometry)
    ending = (int(residual is not None), activation)
    if depth != features.shape[1]:
        rows, columns, run, warps = _depthwise_tile(stride)
        lines = height if rows == 1 else blocks(height, rows * dilation) * dilation
        _depthwise.launch(
            blocks(images * lines * width, columns) * blocks(channels, run),
            *(*tensors, images * lines * width, *sizes, *ending, lines),
            SIDE=side,
            VECTOR=vector,
            ROWS=rows,
            PIXELS=columns,
            CHANNELS=run,
            warps=warps,
        )
        return
    pixels, run, step, stages = _dense_tile(channels, depth, side)
    in_vector = _vector_width(depth, weight)
    _dense.launch(
        blocks(images * height * width, pixels) * blocks(channels, run),
        *(*tensors, images * height * width, *sizes, *ending, depth // in_vector),
        SIDE=side,
        BANDS=depth if depth < 8 else 0,
        IN_VECTOR=in_vector,
        VECTOR=vector,
        PIXELS=pixels,
        CHANNELS=run,
        STEP=step,
        STAGES=stages,
    )


def _depthwise_tile(stride: int) -> tuple[int, int, int, int]:
    """Rows, pixels in each, channels and warps."""
    return (4, 32, 32, 4) if stride == 1 else (1, 64, 32, 4)


def _dense_tile(channels: int, depth: int, side: int) -> tuple[int, int, int, int]:
    """Pixels, output channels, inputs a step, and stages."""
    if depth % 8:  # An image, whose values are gathered one by one.
        return 128, 32 if channels <= 32 else 64, 32, 1
    return (64, 64, 64, 3) if side == 1 and depth > 128 else (128, 32 if channels <= 16 else 64, 32, 3)


def _vector_width(channels: int, like: Tensor) -> int:
    """How many channels one aligned load takes: all that fit, or one, to keep the variants few."""
    most = 16 // like.element_size()
    return most if channels % most == 0 else 1


@triton.jit
def _ended(
    total: tl.tensor, residuals: tl.tensor, inside: tl.tensor, adds: tl.tensor, activation: tl.tensor
) -> tl.tensor:
    """NaN stays NaN, as in torch."""
    if adds != 0:
        total += tl.load(residuals, inside, 0.0).to(total.dtype)
    if activation == _RELU:
        total = tl.where(total < 0, 0.0, total)
    elif activation == _RELU6:
        total = tl.where(total < 0, 0.0, tl.where(total > 6, 6.0, total))
    elif activation == _HARDSWISH:
        total *= tl.minimum(tl.maximum(total + 3, 0.0), 6.0) * tl.full([], 1 / 6, total.dtype)
    elif activation == _SILU:
        total /= 1 + tl.exp(-total)
    return total


@Kernel
def _dense(
    features: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, output: tl.tensor,
    pixels: tl.int32, vectors: tl.int32, source_height: tl.int32, source_width: tl.int32, height: tl.int32,
    width: tl.int32, stride: tl.int32, padding: tl.int32, dilation: tl.int32, adds: tl.int32,
    activation: tl.int32, in_vectors: tl.int32,
    SIDE: tl.constexpr, BANDS: tl.constexpr, IN_VECTOR: tl.constexpr, VECTOR: tl.constexpr,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A product of pixels by weights, whose inner axis runs over the taps and each tap's channels.

    `BANDS` is the depth of an image, or 0. Each of its values costs a division, which a constant makes cheap.
    """
    channels, depth = vectors * VECTOR, BANDS if BANDS else in_vectors * IN_VECTOR
    across, inner = (channels + CHANNELS - 1) // CHANNELS, SIDE * SIDE * depth
    c = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    pixel = tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS)[:, None]
    line = pixel // width
    image = line // height
    top, left = (line - image * height) * stride - padding, (pixel - line * width) * stride - padding
    origin = features + ((image.to(tl.int64) * source_height + top) * source_width + left) * depth
    filters = weight + c.to(tl.int64) * inner

    total = tl.zeros([PIXELS, CHANNELS], bias.dtype.element_ty)
    for first in tl.range(0, inner, STEP, num_stages=STAGES):
        k, down = first + tl.arange(0, STEP)[None, :], first + tl.arange(0, STEP)[:, None]
        y, x, offset = 0, 0, k
        if SIDE > 1:
            tap = k // depth
            y, x = tap // SIDE * dilation, tap % SIDE * dilation
            offset = (y.to(tl.int64) * source_width + x) * depth + k % depth
        inside = (top + y >= 0) & (top + y < source_height) & (left + x >= 0) & (left + x < source_width)
        values = tl.load(origin + offset, inside & (pixel < pixels) & (k < inner), 0.0)
        taps = tl.load(filters + down, (down < inner) & (c < channels), 0.0)
        total = tl.dot(values.to(taps.dtype), taps, total, input_precision="ieee", out_dtype=total.dtype)

    place, inside = pixel.to(tl.int64) * channels + c, (pixel < pixels) & (c < channels)
    total += tl.load(bias + c, c < channels, 0.0)
    tl.store(output + place, _ended(total, residual + place, inside, adds, activation), inside)


@Kernel
def _depthwise(
    features: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, output: tl.tensor,
    pixels: tl.int32, vectors: tl.int32, source_height: tl.int32, source_width: tl.int32, height: tl.int32,
    width: tl.int32, stride: tl.int32, padding: tl.int32, dilation: tl.int32, adds: tl.int32,
    activation: tl.int32, lines: tl.int32,
    SIDE: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """A thread takes `ROWS` pixels that lie a dilation apart, and so share most of their inputs.

    Several need a stride of 1. `pixels` and each image's `lines` count only the first of them.
    """
    channels = vectors * VECTOR
    across = (channels + CHANNELS - 1) // CHANNELS
    c = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    pixel = tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS)[:, None]
    line = pixel // width
    image, x, y = (line // lines).to(tl.int64), pixel - line * width, line % lines
    y += y // dilation * dilation * (ROWS - 1)
    top, left, inside = y * stride - padding, x * stride - padding, (pixel < pixels) & (c < channels)
    origin = features + ((image * source_height + top) * source_width + left) * channels + c
    step = dilation.to(tl.int64) * channels
    own = tl.broadcast_to(c, (PIXELS, CHANNELS))  # So each weight is loaded by the threads that use it.

    totals: tl.tuple = ()
    for _row in tl.static_range(ROWS):
        totals += (tl.zeros([PIXELS, CHANNELS], bias.dtype.element_ty),)
    j = 0
    while j < SIDE:
        in_column = inside & (left + j * dilation >= 0) & (left + j * dilation < source_width)
        values: tl.tuple = ()
        for i in tl.static_range(ROWS + SIDE - 1):
            wanted = in_column & (top + i * dilation >= 0) & (top + i * dilation < source_height)
            values += (tl.load(origin + (i * source_width + j) * step, wanted, 0.0).to(totals[0].dtype),)
        for i in tl.static_range(SIDE):
            tap = tl.load(weight + (i * SIDE + j) * channels + own, c < channels, 0.0).to(totals[0].dtype)
            updated: tl.tuple = ()
            for row in tl.static_range(ROWS):
                updated += (totals[row] + values[row + i] * tap,)
            totals = updated
        j += 1

    shift = tl.load(bias + own, c < channels, 0.0)
    for row in tl.static_range(ROWS):
        place = ((image * height + y) * width + x) * channels + c + row * step * width
        wanted_row = inside & (y + row * dilation < height)
        ended = _ended(totals[row] + shift, residual + place, wanted_row, adds, activation)
        tl.store(output + place, ended, wanted_row)
