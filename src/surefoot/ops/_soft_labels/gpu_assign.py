"""The assignment in Triton. A program holds all the points around one object, and skips padding.

Each point has two words, which objects change atomically in any order with the same result: the least cost
offered, above that object's row, and the number of votes, above the sum of the voters' rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import blocks
from surefoot._runtime.rehearsed import RehearsedKernel
from surefoot.ops._boxes.gpu_overlap import overlap
from surefoot.ops._boxes.gpu_table import COS, SIN, H, W, X, Y, box_fields, checked_box, widen
from surefoot.ops._soft_labels import points as rules
from surefoot.ops._soft_labels.gpu_points import (
    BLOCK,
    class_loss,
    decode,
    level_start,
    load_row,
    place_of,
    quality_focal_loss,
)

_REACH, _SOFT_RADIUS, _MOST_POINTS, _IOU_WEIGHT, _LEAST_IOU = map(
    tl.constexpr, (rules.REACH, rules.SOFT_RADIUS, rules.MOST_POINTS, rules.IOU_WEIGHT, rules.LEAST_IOU)
)
_LANES, _NO_KEY, _VOTE = tl.constexpr(512), tl.constexpr(2**63 - 1), tl.constexpr(2**32)
_MOST_PROGRAMS = 1056


def assign(
    logits: Tensor, raw: Tensor, boxes: Tensor, labels: Tensor, rows: int, columns: int, exponential: bool,
    owner: Tensor, quality: Tensor, record: Tensor,
) -> None:  # fmt: skip
    (batch, objects, width), points, classes = boxes.shape, owner.numel(), logits.shape[2]
    table, background = quality.new_empty(10, batch * objects), torch.empty_like(quality)
    is_open, (offers, votes) = (
        owner.new_empty(points, dtype=torch.int8),
        owner.new_empty(2, points + points % 2),
    )
    _prepare.launch(
        blocks(max(points, batch * objects), BLOCK.value),
        *(logits, boxes, labels, table, background, is_open, offers, votes, record),
        *(points, batch * objects, classes),
        WIDTH=width,
    )
    programs, sizes = min(batch * objects, _MOST_PROGRAMS), (batch, objects, rows, columns)
    _open_points.launch(programs, table, is_open, *sizes)
    _choose_points.launch(
        programs, table, labels, logits, raw, background, is_open, offers, votes,
        *sizes, classes, int(exponential), WIDTH=width, warps=8,
    )  # fmt: skip
    _settle_points.launch(
        blocks(points, BLOCK.value),
        table,
        raw,
        offers,
        votes,
        owner,
        quality,
        *sizes,
        int(exponential),
        WIDTH=width,
    )


@RehearsedKernel
def _prepare(
    logits: tl.tensor, boxes: tl.tensor, labels: tl.tensor, table: tl.tensor, background: tl.tensor,
    is_open: tl.tensor, offers: tl.tensor, votes: tl.tensor, record: tl.tensor,
    points: tl.int64, length: tl.int64, classes: tl.int32, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each point's class cost as background, and each object's fields. Padding gets no area."""
    index, zeros = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    tl.store(
        background + index, class_loss(logits, index, index < points, classes, zeros, zeros), index < points
    )
    tl.store(is_open + index, 0, index < points)
    tl.store(offers + index, _NO_KEY, index < points)
    tl.store(votes + index, 0, index < points)
    if tl.program_id(0).to(tl.int64) * BLOCK < length:
        label = tl.load(labels + index, index < length, -1)
        is_real = (label >= 0) & (label < classes)
        given: tl.tuple = ()
        for column in tl.static_range(WIDTH):
            given += (widen(tl.load(boxes + index * WIDTH + column, is_real, 0.0)),)
        checked = checked_box(given, record, index, is_real, WIDTH)
        box: tl.tuple = ()
        for column in tl.static_range(WIDTH):
            box += (checked[column].to(tl.float32),)
        fields = box_fields(box, tl.float32, WIDTH)
        for field in tl.static_range(10):
            tl.store(table + field * length + index, fields[field], index < length)


@triton.jit
def _load_objects(first: tl.tensor, length: tl.tensor) -> tl.tuple:
    fields: tl.tuple = ()
    for field in tl.static_range(10):
        fields += (tl.load(first + field * length),)
    return fields


@triton.jit
def _around(box: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The points around a box, which of them are on the grid, and their x, y and stride."""
    lane, side = tl.arange(0, _LANES), 2 * _REACH
    level = tl.minimum(lane // (side * side), 2)
    stride, across = (8 << level).to(tl.float32), columns << (2 - level)
    column = tl.floor(box[X] / stride) + (lane % side + 1 - _REACH)
    row = tl.floor(box[Y] / stride) + (lane // side % side + 1 - _REACH)
    is_near = (column >= 0) & (column < across) & (row >= 0) & (row < rows << (2 - level))
    point = level_start(level, rows * columns) + row.to(tl.int32) * across + column.to(tl.int32)
    return point, is_near & (lane < 3 * side * side), column * stride, row * stride, stride


@RehearsedKernel
def _open_points(
    table: tl.tensor,
    is_open: tl.tensor,
    batch: tl.int64,
    objects: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
) -> None:
    turn = tl.program_id(0).to(tl.int64)
    while turn < batch * objects:  # The images' first rows come first, so all programs get as much padding.
        box = _load_objects(table + turn % batch * objects + turn // batch, batch * objects)
        if (box[W] > 0) & (box[H] > 0):
            point, is_near, x, y, stride = _around(box, rows, columns)
            dx, dy = x - box[X], y - box[Y]
            inside = is_near & (tl.abs(dx * box[COS] + dy * box[SIN]) < box[W])
            inside &= tl.abs(dy * box[COS] - dx * box[SIN]) < box[H]
            if tl.max(inside.to(tl.int32)) == 0:
                squared = tl.where(is_near & (stride == 8), dx * dx + dy * dy, float("inf"))
                inside = squared <= tl.minimum(tl.min(squared), 64.0)
            tl.store(is_open + turn % batch * level_start(3, rows * columns) + point, 1, inside)
        turn += tl.num_programs(0)


@triton.jit
def _iou(box: tl.tuple, predicted: tl.tuple) -> tl.tensor:
    x, y, w, h, _, cos, sin = predicted[:7]
    other = (x, y, tl.abs(w) / 2, tl.abs(h) / 2, cos, sin, tl.zeros_like(x), tl.zeros_like(x))
    return overlap(box, other, False, False)


@triton.jit
def _above(values: tl.tensor, low: tl.tensor) -> tl.tensor:
    """The bits of floats that are not negative are in their order."""
    return values.to(tl.int32, bitcast=True).to(tl.int64) << 32 | low


@RehearsedKernel
def _choose_points(
    table: tl.tensor, labels: tl.tensor, logits: tl.tensor, raw: tl.tensor, background: tl.tensor,
    is_open: tl.tensor, offers: tl.tensor, votes: tl.tensor, batch: tl.int64, objects: tl.int64,
    rows: tl.int32, columns: tl.int32, classes: tl.int32, exponential: tl.int32, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    turn, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _LANES)
    while turn < batch * objects:
        sample, row = turn % batch, turn // batch
        box = _load_objects(table + sample * objects + row, batch * objects)
        if (box[W] > 0) & (box[H] > 0):
            own, is_near, x, y, stride = _around(box, rows, columns)
            point = sample * level_start(3, rows * columns) + own
            counts = tl.load(is_open + point, is_near, 0) != 0
            predicted = decode(
                load_row(raw + point * WIDTH, is_near, WIDTH), (x, y, stride), exponential, WIDTH
            )
            iou = tl.where(counts, _iou(box, predicted), 0.0)
            label = tl.load(labels + sample * objects + row)
            logit = tl.load(logits + point * classes + label, is_near, 0.0).to(tl.float32)
            distance = tl.sqrt((x - box[X]) * (x - box[X]) + (y - box[Y]) * (y - box[Y])) / stride
            cost = tl.load(background + point, is_near, 0.0) - quality_focal_loss(logit, 0.0)
            cost += quality_focal_loss(logit, iou) - _IOU_WEIGHT * tl.log(iou + _LEAST_IOU)
            cost += tl.exp((distance - _SOFT_RADIUS) * 2.302585092994046)
            cost = tl.where(cost > 0, cost, 0.0)
            tl.atomic_min(offers + point, _above(cost, row), counts, sem="relaxed")

            keys, total, taken = _above(iou, lane), tl.zeros([], tl.float32), 0
            while taken < _MOST_POINTS:
                best = tl.max(keys)
                total += (best >> 32).to(tl.int32).to(tl.float32, bitcast=True)
                keys, taken = tl.where(keys == best, 0, keys), taken + 1
            keys, left = tl.where(counts, _above(cost, lane), _NO_KEY), tl.maximum(total.to(tl.int32), 1)
            while left > 0:
                keys, left = tl.where(keys == tl.min(keys), _NO_KEY, keys), left - 1
            tl.atomic_add(votes + point, row + _VOTE, counts & (keys == _NO_KEY), sem="relaxed")
        turn += tl.num_programs(0)


@RehearsedKernel
def _settle_points(
    table: tl.tensor, raw: tl.tensor, offers: tl.tensor, votes: tl.tensor, owner: tl.tensor,
    quality: tl.tensor, batch: tl.int64, objects: tl.int64, rows: tl.int32, columns: tl.int32,
    exponential: tl.int32, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    point, count = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), level_start(3, rows * columns)
    inside = point < batch * count
    voted = tl.load(votes + point, inside, 0)
    row = tl.where(voted >> 33 != 0, tl.load(offers + point, inside, 0), voted) & (_VOTE - 1)
    box = _load_objects(table + tl.where(inside, point // count * objects + row, 0), batch * objects)
    place = place_of((point % count).to(tl.int32), rows, columns)
    iou = _iou(box, decode(load_row(raw + point * WIDTH, inside, WIDTH), place, exponential, WIDTH))
    tl.store(owner + point, row, inside)
    tl.store(quality + point, tl.where(voted != 0, iou, 0.0), inside)
