"""`DeltaXYWHACoder.decode` and `MidpointOffsetCoder.decode` in Triton. NaN stays NaN, for NMS to report."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._proposals.gpu_select import Pyramid, level_size

_BLOCK = 128
_MOST_LOG_SCALE = tl.constexpr(math.log(1000 / 16))
_QUARTER = tl.constexpr(math.pi / 2)
_LAST_ANGLE = tl.constexpr(math.pi / 2 * (1 - 2**-23))


def decode_anchors(
    predicted: Tensor, rows: Tensor, shapes: Tensor, pyramid: Pyramid, stride: float,
    weights: Sequence[float], rules: tuple[float, bool, bool], found: Sequence[Tensor],
) -> None:  # fmt: skip
    least_side, axis_aligned, only_finite = rules
    _decode_anchors.launch(
        blocks(rows.numel(), _BLOCK),
        *(predicted, rows, shapes, *found, *pyramid, predicted.shape[1], rows.shape[1], rows.numel()),
        *(stride, *weights, least_side, int(axis_aligned), int(only_finite)),
        DELTAS=predicted.shape[2] - 1,
        BLOCK=_BLOCK,
    )


def decode_proposals(
    deltas: Tensor, labels: Tensor, proposals: Tensor, weights: Sequence[float], boxes: Tensor
) -> None:
    sizes = (*deltas.stride(), labels.shape[2], labels.numel())
    _decode_proposals.launch(
        blocks(labels.numel(), _BLOCK), deltas, labels, proposals, boxes, *sizes, *weights, BLOCK=_BLOCK
    )


@triton.jit
def _load(first: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for column in tl.static_range(COUNT):
        values += (tl.load(first + column * stride).to(tl.float32),)
    return values


@triton.jit
def _store(boxes: tl.tensor, box: tl.tuple, mask: tl.tensor) -> None:
    for column in tl.static_range(5):
        tl.store(boxes + column, box[column], mask)


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit
def _scaled(side: tl.tensor, log_scale: tl.tensor) -> tl.tensor:
    return side * tl.exp(_clamp(log_scale, -_MOST_LOG_SCALE, _MOST_LOG_SCALE))


@triton.jit
def _angle_of(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """For `x` above 0. Triton has no portable arctangent. Each round cubes the error, of 0.07 at first."""
    angle = _QUARTER * y / (x + tl.abs(y))
    for _ in tl.static_range(2):
        cos, sin = tl.cos(angle), tl.sin(angle)
        angle += (y * cos - x * sin) / (x * cos + y * sin)
    return angle


@triton.jit
def in_le90(x: tl.tensor, y: tl.tensor, w: tl.tensor, h: tl.tensor, angle: tl.tensor) -> tl.tuple:
    angle = tl.where(w < h, angle + _QUARTER, angle)
    angle -= tl.floor((angle + _QUARTER) / (2 * _QUARTER)) * (2 * _QUARTER)
    return x, y, tl.where(w < h, h, w), tl.where(w < h, w, h), _clamp(angle, -_QUARTER, _LAST_ANGLE)


@triton.jit
def _moved(box: tl.tuple, deltas: tl.tuple, weights: tl.tuple) -> tl.tuple:
    x, y, w, h, angle = box
    along, across = deltas[0] / weights[0] * w, deltas[1] / weights[0] * h
    cos, sin = tl.cos(angle), tl.sin(angle)
    w, h = _scaled(w, deltas[2] / weights[1]), _scaled(h, deltas[3] / weights[1])
    x, y = x + (along * cos - across * sin), y + (across * cos + along * sin)
    return in_le90(x, y, w, h, angle + deltas[4] / weights[2])


@triton.jit
def _from_midpoints(box: tl.tuple, deltas: tl.tuple) -> tl.tuple:
    reach_x, reach_y = _scaled(box[2], deltas[2]) / 2, _scaled(box[3], deltas[3]) / 2
    top_x, right_y = _clamp(deltas[4], -1.0, 1.0) * reach_x, _clamp(deltas[5], -1.0, 1.0) * reach_y
    longer = tl.maximum(top_x * top_x + reach_y * reach_y, reach_x * reach_x + right_y * right_y)
    top = _angle_of(reach_y, top_x) - _QUARTER
    half_gap, diagonal = (_angle_of(reach_x, right_y) - top) / 2, 2 * tl.sqrt(longer)
    w, h = diagonal * tl.abs(tl.sin(half_gap)), diagonal * tl.abs(tl.cos(half_gap))
    return in_le90(box[0] + deltas[0] * box[2], box[1] + deltas[1] * box[3], w, h, top + half_gap + _QUARTER)


@Kernel
def _decode_anchors(
    predicted: tl.tensor, rows: tl.tensor, shapes: tl.tensor,
    boxes: tl.tensor, compared: tl.tensor, logits: tl.tensor, level_of: tl.tensor, valid: tl.tensor,
    levels: tl.int32, height: tl.int64, width: tl.int64, each: tl.int64, anchors: tl.int64, total: tl.int64,
    slots: tl.int64, stride: tl.float32, shift_weight: tl.float32, scale_weight: tl.float32,
    angle_weight: tl.float32, least_side: tl.float32, axis_aligned: tl.int32, only_finite: tl.int32,
    DELTAS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, slot = slot < slots, tl.minimum(slot, slots - 1)
    row = tl.load(rows + slot)
    cell, level, finer = row // each, tl.zeros([BLOCK], tl.int64), 0
    while finer < levels - 1:
        down, across = level_size(finer, height, width)
        later = (level == finer) & (cell >= down * across)
        cell, level = tl.where(later, cell - down * across, cell), level + later.to(tl.int64)
        finer += 1
    columns, scale = level_size(level, height, width)[1], (1 << level).to(tl.float32)
    w, h, angle = _load(shapes + row % each * 3, 1, 3)
    x, y = (cell % columns).to(tl.float32), (cell // columns).to(tl.float32)
    anchor = (x * (stride * scale), y * (stride * scale), w * scale, h * scale, angle)

    predicted += (slot // total * anchors + row) * (DELTAS + 1)
    logit, deltas = tl.load(predicted).to(tl.float32), _load(predicted + 1, 1, DELTAS)
    if DELTAS == 6:
        box = _from_midpoints(anchor, deltas)
    else:
        box = _moved(anchor, deltas, (shift_weight, scale_weight, angle_weight))
    finite = tl.abs(logit) < float("inf")
    for column in tl.static_range(DELTAS):
        finite &= tl.abs(deltas[column]) < float("inf")
    tl.store(valid + slot, ~(box[3] < least_side) & (finite | (only_finite == 0)), real)
    tl.store(logits + slot, logit, real)
    tl.store(level_of + slot, level, real)
    _store(boxes + slot * 5, box, real)
    x, y, w, h, angle = box
    if axis_aligned != 0:
        cos, sin = tl.abs(tl.cos(angle)), tl.abs(tl.sin(angle))
        w, h, angle = w * cos + h * sin, h * cos + w * sin, tl.zeros([BLOCK], tl.float32)
    _store(compared + slot * 5, (x, y, w, h, angle), real)


@Kernel
def _decode_proposals(
    deltas: tl.tensor, labels: tl.tensor, proposals: tl.tensor, boxes: tl.tensor,
    row_stride: tl.int64, class_stride: tl.int64, column_stride: tl.int64, each: tl.int64, slots: tl.int64,
    shift_weight: tl.float32, scale_weight: tl.float32, angle_weight: tl.float32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, slot = slot < slots, tl.minimum(slot, slots - 1)
    own = _load(deltas + slot // each * row_stride + tl.load(labels + slot) * class_stride, column_stride, 5)
    box = _moved(_load(proposals + slot // each * 5, 1, 5), own, (shift_weight, scale_weight, angle_weight))
    _store(boxes + slot * 5, box, real)
