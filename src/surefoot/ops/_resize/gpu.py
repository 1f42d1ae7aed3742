"""Bilinear resize in Triton.

Either layout is `(planes, rows, columns, depth)` in memory: depth is the channels, or 1. A thread moves one
vector of up to 16 bytes along the depth.
"""

from math import gcd

import torch
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot._runtime.layout import arithmetic_dtype, is_channels_last
from surefoot.ops._resize.axis import Axis
from surefoot.ops._resize.axis_gpu import cell_of, cell_start, lerp, neighbours, share_after

_BLOCK = 128
_LINES = 4
_REALS = {torch.float32: tl.float32, torch.float64: tl.float64}


def resize(features: Tensor, resized: Tensor, align_corners: bool) -> None:
    depth = features.shape[1] if is_channels_last(features) else 1
    width = gcd(depth, 16 // features.element_size())
    planes, vectors = resized.shape[0] * resized.shape[1] // depth, resized.shape[3] * depth // width
    reach = 2 * (max(features.shape[2:]) + 1) * (max(resized.shape[2:]) + _BLOCK + _LINES)
    _resize.launch(
        planes * blocks(resized.shape[2], _LINES) * blocks(vectors, _BLOCK),
        features,
        resized,
        depth // width,
        *Axis.between(features.shape[2], resized.shape[2], align_corners),
        *Axis.between(features.shape[3], resized.shape[3], align_corners),
        REAL=_REALS[arithmetic_dtype(features)],
        INDEX=tl.int32
        if max(reach, 2 * vectors) < 2**31
        else tl.int64,  # Division is the kernel's main cost.
        LINES=_LINES,
        BLOCK=_BLOCK,
        WIDTH=width,
    )


def resize_backward(gradient: Tensor, gathered: Tensor, align_corners: bool) -> None:
    """Sum over rows, then over columns, so that even a 1 x 1 source keeps the GPU full."""
    depth = gradient.shape[1] if is_channels_last(gradient) else 1
    rows = Axis.between(gathered.shape[2], gradient.shape[2], align_corners)
    columns = Axis.between(gathered.shape[3], gradient.shape[3], align_corners)
    real = arithmetic_dtype(gradient)
    halfway = gradient.new_empty(gradient.numel() // rows.output * rows.source, dtype=real)
    for source, result, axis, stride in (
        (gradient, halfway, rows, columns.output * depth),
        (halfway, gathered, columns, depth),
    ):
        width = gcd(stride, 16 // gradient.element_size())
        vectors = result.numel() // width
        _gather_along_axis.launch(
            blocks(vectors, _BLOCK),
            source,
            result,
            vectors,
            stride // width,
            *axis,
            min(2 * axis.widest_cell, axis.output),
            REAL=_REALS[real],
            BLOCK=_BLOCK,
            WIDTH=width,
        )


@Kernel
def _resize(
    features: tl.tensor, resized: tl.tensor, depth: tl.int64,
    h: tl.int64, height: tl.int64, y_step: tl.int64, y_offset: tl.int64, y_unit: tl.int64,
    w: tl.int64, width: tl.int64, x_step: tl.int64, x_offset: tl.int64, x_unit: tl.int64,
    REAL: tl.constexpr, INDEX: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A thread takes the same vector of a few lines."""
    rows = (h.to(INDEX), height.to(INDEX), y_step.to(INDEX), y_offset.to(INDEX), y_unit.to(INDEX))
    columns = (w.to(INDEX), width.to(INDEX), x_step.to(INDEX), x_offset.to(INDEX), x_unit.to(INDEX))
    runs, bands = (
        ((width * depth + BLOCK - 1) // BLOCK).to(tl.int32),
        ((height + LINES - 1) // LINES).to(tl.int32),
    )
    plane, band = (
        (tl.program_id(0) // runs // bands).to(tl.int64),
        (tl.program_id(0) // runs % bands).to(INDEX),
    )
    vector = ((tl.program_id(0) % runs).to(INDEX) * BLOCK + tl.arange(0, BLOCK))[:, None]
    x, lanes = vector // depth.to(INDEX), tl.arange(0, WIDTH)[None, :]
    x_cell = cell_of(x, columns)
    left, right = neighbours(x_cell, columns)
    origin = features + (plane * h * w * depth + vector - x * depth) * WIDTH + lanes
    on_left, on_right = origin + left * depth * WIDTH, origin + right * depth * WIDTH
    across, pitch = share_after(x, x_cell, columns, REAL), w * depth * WIDTH
    results: tl.tuple = ()
    for line in tl.static_range(LINES):
        y = band * LINES + line
        y_cell = cell_of(y, rows)
        top, bottom = neighbours(y_cell, rows)
        upper = lerp(
            tl.load(on_left + top * pitch, x < width).to(REAL),
            tl.load(on_right + top * pitch, x < width).to(REAL),
            across,
        )
        lower = lerp(
            tl.load(on_left + bottom * pitch, x < width).to(REAL),
            tl.load(on_right + bottom * pitch, x < width).to(REAL),
            across,
        )
        results += (lerp(upper, lower, share_after(y, y_cell, rows, REAL)),)
    for line in tl.static_range(LINES):
        y = band * LINES + line
        target = resized + ((plane * height + y) * width * depth + vector) * WIDTH + lanes
        tl.store(target, results[line], (x < width) & (y < height))


@Kernel
def _gather_along_axis(
    gradient: tl.tensor, gathered: tl.tensor, vectors: tl.int64, stride: tl.int64,
    source: tl.int64, output: tl.int64, step: tl.int64, offset: tl.int64, unit: tl.int64, reach: tl.int64,
    REAL: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    axis = (source, output, step, offset, unit)
    vector = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    inside = vector < vectors
    line = vector // stride
    plane = line // source
    own = line - plane * source

    # A source pixel feeds the cell before it and the cell after it.
    start, middle, stop = cell_start(own - 1, axis), cell_start(own, axis), cell_start(own + 1, axis)
    lanes = tl.arange(0, WIDTH)[None, :]
    origin = gradient + ((plane * output - line) * stride + vector) * WIDTH + lanes
    total = tl.zeros([BLOCK, WIDTH], REAL)
    done = 0
    while done < reach:
        for ahead in tl.static_range(4):
            pixel = start + done + ahead
            share = share_after(pixel, tl.where(pixel < middle, own - 1, own), axis, REAL)
            value = tl.load(origin + pixel * stride * WIDTH, inside & (pixel < stop), 0.0).to(REAL)
            total += tl.where(pixel < middle, share, 1 - share) * value
        done += 4
    tl.store(gathered + vector * WIDTH + lanes, total, inside)
