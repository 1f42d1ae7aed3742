"""The losses and their gradients in Triton, one pass each. A point's IoU is its quality, so it is known."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import blocks
from surefoot._runtime.rehearsed import RehearsedKernel
from surefoot.ops._batch_norm.tables_gpu import add_parts
from surefoot.ops._boxes.gpu_gradient import area_gradient
from surefoot.ops._soft_labels.gpu_points import (
    BLOCK,
    CLASSES,
    MOST_LOG_DISTANCE,
    class_loss,
    decode,
    entropy,
    level_start,
    load_row,
    place_of,
)


def loss_sums(given: tuple[Tensor, ...], rows: int, columns: int, exponential: bool) -> Tensor:
    programs, sizes, width = _plan(*given)
    table = given[0].new_empty((1, programs, 3), dtype=torch.float32)
    _sum_losses.launch(programs, *given, table, *sizes, rows, columns, int(exponential), WIDTH=width)
    return add_parts(table)[0]


def loss_gradients(
    given: tuple[Tensor, ...], rows: int, columns: int, exponential: bool, *gradients: Tensor
) -> None:
    programs, sizes, width = _plan(*given)
    _loss_gradients.launch(programs, *given, *gradients, *sizes, rows, columns, int(exponential), WIDTH=width)


def _plan(logits: Tensor, raw: Tensor, boxes: Tensor, *_: Tensor) -> tuple[int, tuple[int, ...], int]:
    points = logits.shape[:2].numel()
    return blocks(points, BLOCK.value), (points, boxes.shape[1], logits.shape[2]), raw.shape[2]


@triton.jit
def _targets(
    boxes: tl.tensor, labels: tl.tensor, row: tl.tensor, is_positive: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """`(cx, cy, w, h, theta, cos, sin)`, and the label."""
    box, label = load_row(boxes + row * WIDTH, is_positive, WIDTH), tl.load(labels + row, is_positive, 0)
    if WIDTH == 5:
        target = (box[0], box[1], box[2], box[3], box[4], tl.cos(box[4]), tl.sin(box[4]), label)
    else:
        w, h, zeros = box[2] - box[0], box[3] - box[1], tl.zeros_like(box[0])
        target = (box[0] + w / 2, box[1] + h / 2, w, h, zeros, zeros + 1, zeros, label)
    return target


@triton.jit
def _hull(box: tl.tuple, target: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """The length that covers both along an axis, and its gradient by the box's centre and side."""
    shift, half, other = box[AXIS] - target[AXIS], tl.abs(box[2 + AXIS]) / 2, target[2 + AXIS] / 2
    high, low = _step(half + shift - other), _step(half - shift - other)
    return tl.maximum(half + shift, other) + tl.maximum(half - shift, other), high - low, (high + low) / 2


@triton.jit
def _step(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x == 0, 0.5, 0.0))


@RehearsedKernel
def _sum_losses(
    logits: tl.tensor, raw: tl.tensor, boxes: tl.tensor, labels: tl.tensor, owner: tl.tensor,
    quality: tl.tensor, table: tl.tensor, points: tl.int64, objects: tl.int64, classes: tl.int32,
    rows: tl.int32, columns: tl.int32, exponential: tl.int32, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    point, count = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), level_start(3, rows * columns)
    inside = point < points
    iou, own = tl.load(quality + point, inside, 0.0), load_row(raw + point * WIDTH, inside, WIDTH)
    target = _targets(
        boxes, labels, point // count * objects + tl.load(owner + point, inside, 0), iou > 0, WIDTH
    )
    miss = 1 - iou
    if WIDTH == 4:
        box = decode(own, place_of((point % count).to(tl.int32), rows, columns), exponential, WIDTH)
        union = (tl.abs(box[2] * box[3]) + target[2] * target[3]) / (1 + iou)
        miss += tl.where(iou > 0, 1 - union / (_hull(box, target, 0)[0] * _hull(box, target, 1)[0]), 0.0)
    for column in tl.static_range(WIDTH):
        miss += own[column] * 0.0
    table += tl.program_id(0).to(tl.int64) * 3
    tl.store(table, tl.sum(class_loss(logits, point, inside, classes, target[7], iou)))
    tl.store(table + 1, tl.sum(miss * iou))
    tl.store(table + 2, tl.sum(iou))


@RehearsedKernel
def _loss_gradients(
    logits: tl.tensor, raw: tl.tensor, boxes: tl.tensor, labels: tl.tensor, owner: tl.tensor,
    quality: tl.tensor, incoming: tl.tensor, to_logits: tl.tensor, to_raw: tl.tensor, points: tl.int64,
    objects: tl.int64, classes: tl.int32, rows: tl.int32, columns: tl.int32, exponential: tl.int32,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    point, count = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), level_start(3, rows * columns)
    inside = point < points
    iou, own = tl.load(quality + point, inside, 0.0), load_row(raw + point * WIDTH, inside, WIDTH)
    target = _targets(
        boxes, labels, point // count * objects + tl.load(owner + point, inside, 0), iou > 0, WIDTH
    )
    first = 0
    while first < classes:
        kind = first + tl.arange(0, CLASSES)[None, :]
        there, at = inside[:, None] & (kind < classes), point[:, None] * classes + kind
        values = tl.load(logits + at, there, 0.0).to(tl.float32)
        score, wanted = 1 / (1 + tl.exp(-values)), tl.where(kind == target[7][:, None], iou[:, None], 0.0)
        slope = (score - wanted) * (score - wanted) + 2 * entropy(values, wanted) * score * (1 - score)
        tl.store(to_logits + at, tl.load(incoming) * (score - wanted) * slope, there)
        first += CLASSES

    place = place_of((point % count).to(tl.int32), rows, columns)
    box = decode(own, place, exponential, WIDTH)
    x, y, w, h, cos, sin = box[0], box[1], tl.abs(box[2]), tl.abs(box[3]), box[5], box[6]
    turn = (cos * target[5] + sin * target[6], sin * target[5] - cos * target[6])
    to_x, to_y, to_w, to_h, to_angle = area_gradient((x, y, w, h, box[4], cos, sin), target, turn[0], turn[1])
    union = (w * h + target[2] * target[3]) / (1 + iou)
    # The gradient of the overlap by the shared area, by the box's own, and by its hull with the target.
    by_shared, by_size = (1 + iou) / union, -iou / union
    if WIDTH == 4:
        wide, tall = _hull(box, target, 0), _hull(box, target, 1)
        per_hull = 1 / (wide[0] * tall[0])
        by_shared, by_size = by_shared - per_hull, by_size + per_hull
    to_x, to_y, to_angle = by_shared * to_x, by_shared * to_y, by_shared * to_angle
    to_w, to_h = by_shared * to_w + by_size * h, by_shared * to_h + by_size * w
    if WIDTH == 4:
        by_wide, by_tall = -union * per_hull / wide[0], -union * per_hull / tall[0]
        to_x, to_w = to_x + by_wide * wide[1], to_w + by_wide * wide[2]
        to_y, to_h = to_y + by_tall * tall[1], to_h + by_tall * tall[2]

    along, across = (to_x * cos + to_y * sin) / 2, (to_y * cos - to_x * sin) / 2
    to_w, to_h = tl.where(box[2] < 0, -to_w, to_w), tl.where(box[3] < 0, -to_h, to_h)
    to_angle += to_y * (x - place[0]) - to_x * (y - place[1])
    gradients = (to_w - along, to_h - across, to_w + along, to_h + across, to_angle)
    for column in tl.static_range(WIDTH):
        gradient = gradients[column] * -iou * tl.load(incoming + 1)
        if column < 4:
            by_log = tl.where(own[column] > MOST_LOG_DISTANCE, 0.0, box[7 + column])
            gradient *= tl.where(exponential != 0, by_log, place[2])
        tl.store(to_raw + point * WIDTH + column, tl.where(iou > 0, gradient, 0.0), inside)
