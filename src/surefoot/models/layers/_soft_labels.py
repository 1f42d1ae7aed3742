"""RTMDet's dynamic soft-label assignment, for a whole batch at once and in fixed shapes.

A point's cost grows tenfold with each stride between it and an object's centre, and passes every other cost
by the fifth. So an object weighs only the cells within five strides, and no matrix of all pairs is built.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.hoisting import constant
from surefoot.models.layers._assigners import put_aside
from surefoot.models.layers._postprocessing import take
from surefoot.ops import box_iou_rotated

STRIDES = (8, 16, 32)
_REACH, _SOFT_RADIUS = 5, 3  # In strides.
_MOST_POINTS, _IOU_WEIGHT = 13, 3
_NO_PAIR = 2**63 - 1

Sizes = tuple[tuple[int, int], ...]


class Assignment(NamedTuple):
    """For `(B, N)` points: the row of each one's object, and its box's IoU with that. Both are 0 for none."""

    owner: Tensor
    quality: Tensor


def grid_points(sizes: Sizes, device: torch.device) -> Tensor:
    """`(N, 3)`: the x and y of each cell's top left corner, and its stride. `sizes` are (rows, columns)."""
    levels = []
    for (rows, columns), stride in zip(sizes, STRIDES, strict=True):
        down, across = (torch.arange(count, device=device).float() for count in (rows, columns))
        y, x = torch.meshgrid(down, across, indexing="ij")
        levels.append(torch.stack([x, y, torch.ones_like(x)], -1).flatten(0, 1) * stride)
    return torch.cat(levels)


def aligned_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of `(..., 5)` boxes of one shape."""
    return box_iou_rotated(a.flatten(0, -2), b.flatten(0, -2), aligned=True).view(a.shape[:-1])


def quality_focal_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return entropy * (logits.sigmoid() - wanted).square()


@torch.no_grad()
def assign(logits: Tensor, predicted: Tensor, sizes: Sizes, boxes: Tensor, labels: Tensor) -> Assignment:
    """Each object takes its cheapest points: as many as its 13 best IoUs add up to, and at least one.

    Args:
        logits: `(B, N, classes)`, at the `grid_points` of `sizes`.
        predicted: `(B, N, 5)` finite boxes.
        boxes: `(B, G, 5)` ground truth. A box of no area gets no points.
        labels: `(B, G)`, with -1 for padding.
    """
    batch, count, classes = logits.shape
    boxes = put_aside(boxes, labels >= 0)
    is_real = aligned_iou(boxes, boxes) > 0  # This also reports a bad box by its own row.
    points, distance, is_near, is_inside = _candidates(boxes, is_real, sizes, count)
    flat, pairs = points.flatten(1), points.shape

    def votes(marked: Tensor) -> Tensor:
        """For each pair, how many of the pairs with its point are marked."""
        totals = flat.new_zeros(batch, count, dtype=torch.int32)
        return totals.scatter_add_(1, flat, marked.flatten(1).int()).gather(1, flat).view(pairs)

    is_open = is_near & (votes(is_inside) > 0)
    iou = aligned_iou(take(predicted, flat).view(*pairs, 5), boxes[:, :, None].expand(*pairs, 5)) * is_open

    as_background = quality_focal_loss(logits, torch.zeros_like(logits))
    own_class = (points * classes + labels.clamp(min=0)[..., None]).flatten(1)
    others = as_background.sum(2).gather(1, flat) - as_background.flatten(1).gather(1, own_class)
    cost = others.view(pairs) + quality_focal_loss(logits.flatten(1).gather(1, own_class).view(pairs), iou)
    cost += 10 ** (distance - _SOFT_RADIUS) - _IOU_WEIGHT * (iou + 1e-7).log()
    cost = cost.nan_to_num_(0).clamp_(min=0).masked_fill_(~is_open, math.inf)
    # The bits of a positive float are in its order. With the pair's number below them, no two tie.
    keys = cost.view(torch.int32).long() << 32 | torch.arange(flat.shape[1], device=flat.device).view(
        pairs[1:]
    )

    wanted = iou.topk(_MOST_POINTS).values.sum(2, keepdim=True).long().clamp_(1, _MOST_POINTS)
    is_chosen = is_open & (keys <= keys.topk(_MOST_POINTS, largest=False).values.gather(2, wanted - 1))
    # A point that several chose goes to the object for which it is cheapest, even one that did not choose it.
    keys.masked_fill_(~(is_chosen | (is_open & (votes(is_chosen) > 1))), _NO_PAIR)
    best = flat.new_full((batch, count), _NO_PAIR).scatter_reduce_(1, flat, keys.flatten(1), "amin")
    is_positive = best != _NO_PAIR
    pair = (best & 0xFFFFFFFF) * is_positive
    return Assignment(pair // pairs[2], iou.flatten(1).gather(1, pair) * is_positive)


def _candidates(boxes: Tensor, is_real: Tensor, sizes: Sizes, count: int) -> tuple[Tensor, ...]:
    """`(B, G, K)` points around each box: their indices, their distances from its centre in strides, which
    are on the grid, and which are in the box."""
    right, down, stride, rows, columns, start = constant(_windows, sizes, boxes.device)
    x, y, width, height, angle = boxes[..., None].unbind(2)
    column, row = (x / stride).floor() + right, (y / stride).floor() + down
    is_near = is_real[..., None] & (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
    # The other pairs are spread over the points, so that their atomic writes do not queue at one.
    spare = torch.arange(is_near[0].numel(), device=boxes.device).view(is_near.shape[1:]) % count
    points = torch.where(is_near, start + row.long() * columns.long() + column.long(), spare)

    across, along, cos, sin = column * stride - x, row * stride - y, angle.cos(), angle.sin()
    is_inside = is_near & ((across * cos + along * sin).abs() < width / 2)
    is_inside &= (along * cos - across * sin).abs() < height / 2
    distance = torch.hypot(across, along) / stride
    # An object that falls between the points would never be learnt. It counts the nearest fine one as inside.
    finest = distance.masked_fill(~is_near | (stride > STRIDES[0]), math.inf)
    is_nearest = is_near & (finest <= finest.amin(2, keepdim=True).clamp(max=1))
    return points, distance, is_near, is_inside | (is_nearest & ~is_inside.any(2, keepdim=True))


def _windows(sizes: Sizes, device: torch.device) -> tuple[Tensor, ...]:
    """For each of K candidates: its step right and down, and its level's stride, size and first point."""
    steps = torch.arange(1 - _REACH, _REACH + 1, device=device, dtype=torch.float32)
    down, right = (each.flatten() for each in torch.meshgrid(steps, steps, indexing="ij"))
    levels, start = [], 0
    for stride, (rows, columns) in zip(STRIDES, sizes, strict=True):
        facts = (torch.full_like(down, value) for value in (stride, rows, columns))
        levels.append((right, down, *facts, torch.full_like(down, start, dtype=torch.int64)))
        start += rows * columns
    return tuple(map(torch.cat, zip(*levels, strict=True)))
