"""Encoding pillars, enlarging maps and decoding anchors in Triton."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._proposals.gpu_select import select_best
from surefoot.ops._sparse_conv.gpu_matrices import CHANNELS_A_GROUP, GROUP, rows_apart

__all__ = ["decode", "encode", "enlarge", "select_best"]

_PILLARS, _CHANNELS, _ROWS = 8, 64, 128
_PI = tl.constexpr(math.pi)


def encode(canvas: Tensor, eps: float, absolute: bool, voxels: Tensor, *others: Tensor) -> None:
    _encode.launch(
        blocks(voxels.shape[0], _PILLARS) * blocks(canvas.shape[3], _CHANNELS),
        *(voxels, *others, canvas, *voxels.shape, *canvas.shape[1:], eps, int(absolute)),
        PILLARS=_PILLARS,
        CHANNELS=_CHANNELS,
        warps=2,
    )


def enlarge(target: Tensor, eps: float, maps: Tensor, weight: Tensor, *norm: Tensor) -> None:
    (inputs, size, _, outputs), pixels = weight.shape, maps.shape[:3].numel()
    _enlarge.launch(
        blocks(pixels, _ROWS) * size * size * blocks(outputs, _ROWS),
        *(maps, weight, *norm, target, pixels, maps.shape[2], size),
        *(inputs // GROUP, outputs // GROUP, target.stride(2) // GROUP, eps),
        TILE=_ROWS,
        INPUTS=32,
    )


def decode(results: Sequence[Tensor], limits: Sequence[float], logits: Tensor, *others: Tensor) -> None:
    (*_, best, xs, _, kinds), count = others, results[1].numel()
    sizes = count, best.shape[1], *logits.shape[1:], xs.shape[0], kinds.shape[0]
    _decode.launch(blocks(count, _ROWS), logits, *others, *results, *sizes, *limits, ROWS=_ROWS)


@triton.jit
def _floats(source: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(source, wanted, 0).to(tl.float32)


@Kernel
def _encode(
    voxels: tl.tensor, cells: tl.tensor, counts: tl.tensor, weight: tl.tensor,
    scale: tl.tensor, shift: tl.tensor, mean: tl.tensor, variance: tl.tensor,
    cell_size: tl.tensor, first_centre: tl.tensor, canvas: tl.tensor,
    pillars: tl.int64, slots: tl.int64, width: tl.int64,
    rows: tl.int64, columns: tl.int64, channels: tl.int64, eps: tl.float32, absolute: tl.int32,
    PILLARS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """A point's offset from the mean is that from the centre, less a part that its whole pillar shares."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(channels, CHANNELS)
    pillar = (program // strips * PILLARS + tl.arange(0, PILLARS))[:, None]
    count = tl.load(counts + pillar, pillar < pillars, 0)
    most, real = tl.max(count), count > 0
    if most == 0:
        return
    channel = (program % strips * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    given, weight = channel < channels, weight + channel * (width + 6)
    factor = _floats(scale + channel, given) / tl.sqrt(_floats(variance + channel, given) + eps)
    column, row = tl.load(cells + 4 * pillar + 1, real, 0), tl.load(cells + 4 * pillar + 2, real, 0)
    centre_x = column * tl.load(cell_size) + tl.load(first_centre)
    centre_y, centre_z = row * tl.load(cell_size + 1) + tl.load(first_centre + 1), tl.load(first_centre + 2)
    by_x, mean_x = _weights(weight, width, given)
    by_y, mean_y = _weights(weight + 1, width, given)
    by_z, mean_z = _weights(weight + 2, width, given)

    best, shared = (
        tl.full([PILLARS, CHANNELS], -float("inf"), tl.float32),
        tl.zeros([PILLARS, CHANNELS], tl.float32),
    )
    slot = tl.zeros([], tl.int32)
    while slot < most:
        point, held = voxels + (pillar * slots + slot) * width, slot < count
        x, y = _floats(point, held) - centre_x, _floats(point + 1, held) - centre_y
        z = _floats(point + 2, held) - centre_z
        value, other = x * by_x + y * by_y + z * by_z, tl.full([], 3, tl.int32)
        while other < width:
            value += _floats(point + other, held) * _floats(weight + other, given)
            other += 1
        best = tl.where(held, tl.maximum(best, value * factor), best)
        shared += tl.where(held, x * mean_x + y * mean_y + z * mean_z, 0)
        slot += 1
    best -= shared * factor / tl.maximum(count, 1)
    if absolute:
        at_centre = centre_x * _floats(weight, given) + centre_y * _floats(weight + 1, given)
        best += (at_centre + centre_z * _floats(weight + 2, given)) * factor
    best = tl.where((count < slots) & (best < 0), 0, best)  # An empty slot holds zeros.
    best += _floats(shift + channel, given) - _floats(mean + channel, given) * factor
    place = (tl.load(cells + 4 * pillar, real, 0) * rows + row) * columns + column
    features = tl.where(best < 0, 0, best).to(canvas.dtype.element_ty)
    tl.store(canvas + place * channels + channel, features, real & given)


@triton.jit
def _weights(weight: tl.tensor, width: tl.tensor, given: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For one axis: that of all three offsets together, and that of the one from the mean."""
    from_mean = _floats(weight + width, given)
    return _floats(weight, given) + from_mean + _floats(weight + width + 3, given), from_mean


@Kernel
def _enlarge(
    maps: tl.tensor, weight: tl.tensor,
    scale: tl.tensor, shift: tl.tensor, mean: tl.tensor, variance: tl.tensor, target: tl.tensor,
    pixels: tl.int64, width: tl.int32, size: tl.int32,
    input_groups: tl.int32, output_groups: tl.int32, joined_groups: tl.int32, eps: tl.float32,
    TILE: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program gives one of the places that each of its pixels is enlarged to."""
    inputs, outputs = input_groups * CHANNELS_A_GROUP, output_groups * CHANNELS_A_GROUP
    program, strips, places = tl.program_id(0), tl.cdiv(outputs, TILE), size * size
    start, lane = (program // (strips * places)).to(tl.int64) * TILE, tl.arange(0, TILE)
    place, column = program // strips % places, program % strips * TILE + lane
    given, wanted = column < outputs, (start + lane < pixels)[:, None]
    maps += start * inputs + lane[:, None] * inputs
    weight += (place * outputs + column)[None, :]
    sums = tl.zeros([TILE, TILE], tl.float32)
    for first in tl.range(0, inputs, INPUTS):
        channel = first + tl.arange(0, INPUTS)
        values = tl.load(maps + channel[None, :], wanted & (channel < inputs)[None, :], 0.0)
        source = weight + rows_apart(channel[:, None], places * output_groups)
        sums = tl.dot(values, tl.load(source, (channel < inputs)[:, None] & given[None, :], 0.0), sums)
    factor = _floats(scale + column, given) / tl.sqrt(_floats(variance + column, given) + eps)
    bias = _floats(shift + column, given) - _floats(mean + column, given) * factor
    sums = tl.maximum(sums * factor[None, :] + bias[None, :], 0.0, tl.PropagateNan.ALL)
    # From the start of the first pixel's row, so that dividing is cheap.
    row, along = start // width, (start % width).to(tl.int32) + lane[:, None]
    written = (along + along // width * (size - 1) * width + place // size * width) * size + place % size
    target += row * places * width * joined_groups * CHANNELS_A_GROUP + column[None, :]
    tl.store(
        target + rows_apart(written, joined_groups), sums.to(target.dtype.element_ty), wanted & given[None, :]
    )


@Kernel
def _decode(
    logits: tl.tensor, deltas: tl.tensor, directions: tl.tensor, best: tl.tensor,
    xs: tl.tensor, ys: tl.tensor, kinds: tl.tensor,
    boxes: tl.tensor, scores: tl.tensor, labels: tl.tensor, valid: tl.tensor,
    count: tl.int64, candidates: tl.int64, anchors: tl.int64, classes: tl.int64,
    columns: tl.int64, per_cell: tl.int64,
    threshold: tl.float32, most_log_scale: tl.float32, first_bin: tl.float32, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    given, label = row < count, row % classes
    index = tl.load(best + row // classes, given, 0)
    anchor, cell = row // classes // candidates * anchors + index, index // per_cell
    score = tl.sigmoid(_floats(logits + anchor * classes + label, given))
    tl.store(scores + row, score, given)
    tl.store(labels + row, label, given)
    tl.store(valid + row, ~(score <= threshold), given)

    box, delta, kind = boxes + 7 * row, deltas + 7 * anchor, kinds + index % per_cell * 5
    length, breadth, height = _floats(kind + 1, given), _floats(kind + 2, given), _floats(kind + 3, given)
    diagonal = tl.sqrt_rn(length * length + breadth * breadth)
    tl.store(box, _floats(xs + cell % columns, given) + _floats(delta, given) * diagonal, given)
    tl.store(box + 1, _floats(ys + cell // columns, given) + _floats(delta + 1, given) * diagonal, given)
    tl.store(box + 2, _floats(kind, given) + _floats(delta + 2, given) * height, given)
    for axis in tl.static_range(3):
        log = _floats(delta + 3 + axis, given)
        side = _floats(kind + 1 + axis, given) * tl.exp(tl.where(log > most_log_scale, most_log_scale, log))
        tl.store(box + 3 + axis, side, given)
    turn = (_floats(kind + 4, given) + _floats(delta + 6, given) - first_bin) % _PI
    ahead = tl.where(turn < 0, turn + _PI, turn) + first_bin
    is_behind = _floats(directions + 2 * anchor + 1, given) > _floats(directions + 2 * anchor, given)
    tl.store(box + 6, tl.where(is_behind, tl.where(ahead < 0, ahead + _PI, ahead - _PI), ahead), given)
