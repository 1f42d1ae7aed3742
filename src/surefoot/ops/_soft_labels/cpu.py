"""The assignment in Numba. Each thread takes whole images."""

import math

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._boxes.cpu_overlap import COS, SIN, H, W, X, Y, make_table, overlap
from surefoot.ops._soft_labels.points import (
    IOU_WEIGHT,
    LEAST_IOU,
    MOST_POINTS,
    REACH,
    SOFT_RADIUS,
    STRIDES,
    predicted_boxes,
    quality_focal_loss,
)


def assign(
    logits: Tensor, raw: Tensor, boxes: Tensor, labels: Tensor, rows: int, columns: int, exponential: bool,
    owner: Tensor, quality: Tensor, record: Tensor,
) -> None:  # fmt: skip
    logits, is_real = logits.detach().double(), (labels >= 0) & (labels < logits.shape[2])
    targets = make_table(record, boxes.masked_fill(~is_real[..., None], 0).flatten(0, 1))
    decoded = predicted_boxes(raw.detach().double(), rows, columns, exponential)
    predicted = make_table(torch.zeros_like(record), decoded.flatten(0, 1))
    background = quality_focal_loss(logits, torch.zeros_like(logits)).sum(2)
    parallel_for(
        _assign,
        len(logits),
        *(targets.reshape(*labels.shape, 12), labels.numpy(), predicted.reshape(*owner.shape, 12)),
        *(logits.numpy(), background.numpy(), rows, columns, owner.numpy(), quality.zero_().numpy()),
        nanoseconds_each=20_000 * int(is_real.sum()) / len(logits),
    )


@cpu_kernel
def _near(box: np.ndarray, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points around a box, their distances from its centre in strides, and which count as inside it."""
    most = len(STRIDES) * 4 * REACH**2 if box[W] > 0 and box[H] > 0 else 0
    points, distances, is_inside = np.empty(most, np.int64), np.empty(most), np.empty(most, np.bool_)
    if most == 0:
        return points, distances, is_inside
    count = start = finest = 0
    for stride in STRIDES:
        down, across = rows * STRIDES[-1] // stride, columns * STRIDES[-1] // stride
        top = math.floor(min(max(box[Y] / stride, -1e9), 1e9)) + 1 - REACH
        left = math.floor(min(max(box[X] / stride, -1e9), 1e9)) + 1 - REACH
        for row in range(max(top, 0), min(top + 2 * REACH, down)):
            for column in range(max(left, 0), min(left + 2 * REACH, across)):
                dx, dy = column * stride - box[X], row * stride - box[Y]
                along, aside = dx * box[COS] + dy * box[SIN], dy * box[COS] - dx * box[SIN]
                points[count], distances[count] = start + row * across + column, math.hypot(dx, dy) / stride
                is_inside[count] = abs(along) < box[W] and abs(aside) < box[H]
                count += 1
        start, finest = start + down * across, count if start == 0 else finest
    nearest, is_missed = 1.0, True
    for each in range(count):
        nearest = min(nearest, distances[each]) if each < finest else nearest
        is_missed = is_missed and not is_inside[each]
    for each in range(finest if is_missed else 0):
        is_inside[each] = distances[each] <= nearest
    return points[:count], distances[:count], is_inside[:count]


@cpu_kernel
def _focal(logit: float, wanted: float) -> float:
    entropy = max(logit, 0.0) - logit * wanted + math.log1p(math.exp(-abs(logit)))
    return entropy * (1 / (1 + math.exp(-logit)) - wanted) ** 2


@cpu_kernel
def _pop_least(values: np.ndarray) -> int:
    """Where the first of the least is, or -1 if none is finite. It becomes infinite."""
    place, least = -1, math.inf
    for each in range(len(values)):
        if values[each] < least:
            place, least = each, values[each]
    if place >= 0:
        values[place] = math.inf
    return place


@cpu_kernel
def _points_to_take(minus_ious: np.ndarray) -> int:
    total, left = 0.0, minus_ious.copy()
    for _ in range(min(MOST_POINTS, len(left))):
        total -= minus_ious[_pop_least(left)]
    return max(math.floor(total), 1)


@cpu_kernel
def _assign(
    start: int, stop: int, targets: np.ndarray, labels: np.ndarray, predicted: np.ndarray, logits: np.ndarray,
    background: np.ndarray, rows: int, columns: int, owner: np.ndarray, quality: np.ndarray,
) -> None:  # fmt: skip
    for sample in range(start, stop):
        boxes, found, count = targets[sample], predicted[sample], owner.shape[1]
        is_open, votes = np.zeros(count, np.bool_), np.zeros(count, np.int64)
        least_cost, cheapest = np.full(count, math.inf), np.zeros(count, np.int64)
        for row in range(len(boxes)):
            points, _, is_inside = _near(boxes[row], rows, columns)
            for each in range(len(points)):
                is_open[points[each]] |= is_inside[each]
        for row in range(len(boxes)):
            points, distances, _ = _near(boxes[row], rows, columns)
            minus_ious, costs = np.zeros(len(points)), np.full(len(points), math.inf)
            for each in range(len(points)):
                point = points[each]
                if not is_open[point]:
                    continue
                iou, logit = (
                    overlap(boxes, row, found, point, False),
                    logits[sample, point, labels[sample, row]],
                )
                cost = background[sample, point] - _focal(logit, 0.0) + _focal(logit, iou)
                cost += 10 ** (distances[each] - SOFT_RADIUS) - IOU_WEIGHT * math.log(iou + LEAST_IOU)
                minus_ious[each], costs[each] = -iou, cost
                if cost < least_cost[point]:
                    least_cost[point], cheapest[point] = cost, row
            for _ in range(_points_to_take(minus_ious)):
                place = _pop_least(costs)
                if place >= 0:
                    votes[points[place]] += 1
                    owner[sample, points[place]] = row
        for point in range(count):
            if votes[point] > 1:
                owner[sample, point] = cheapest[point]
            if votes[point]:
                quality[sample, point] = overlap(boxes, owner[sample, point], found, point, False)
