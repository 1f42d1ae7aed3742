"""The definition of the assignment, on the matrix of all pairs."""

import math

import torch
from torch import Tensor

from surefoot.ops._box_formats.conventions import convert_boxes
from surefoot.ops._boxes.reference import box_iou_rotated
from surefoot.ops._soft_labels import points as rules
from surefoot.ops._soft_labels.points import grid_points, predicted_boxes, quality_focal_loss


def assign_soft_labels(
    logits: Tensor, raw: Tensor, boxes: Tensor, labels: Tensor, size: tuple[int, int], exponential: bool
) -> tuple[Tensor, Tensor]:
    predicted, points = predicted_boxes(raw, *size, exponential), grid_points(*size, raw.device).double()
    boxes = boxes.masked_fill(labels[..., None] < 0, 0)
    boxes = boxes if boxes.shape[2] == 5 else convert_boxes(boxes, "xyxy", "surefoot")
    samples = (_assign(points, *each) for each in zip(logits, predicted, boxes, labels, strict=True))
    owner, quality = map(torch.stack, zip(*samples, strict=True))
    return owner, quality


def _assign(
    points: Tensor, logits: Tensor, predicted: Tensor, boxes: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    (x, y, w, h, angle), stride = boxes[..., None].unbind(1), points[:, 2]
    steps = (points[:, :2] / stride[:, None]) - (boxes[:, None, :2] / stride[:, None]).floor()
    is_near = ((steps > -rules.REACH) & (steps <= rules.REACH)).all(2) & (w * h > 0)
    dx, dy, cos, sin = points[:, 0] - x, points[:, 1] - y, angle.cos(), angle.sin()
    is_inside = is_near & ((dx * cos + dy * sin).abs() < w / 2) & ((dy * cos - dx * sin).abs() < h / 2)
    distance = torch.hypot(dx, dy) / stride
    finest = distance.masked_fill(~is_near | (stride > rules.STRIDES[0]), math.inf)
    is_inside |= (finest <= finest.amin(1, keepdim=True).clamp(max=1)) & ~is_inside.any(1, keepdim=True)
    is_open = is_near & is_inside.any(0)

    iou = box_iou_rotated(boxes, predicted) * is_open
    wanted = iou[..., None] * (labels[:, None, None] == torch.arange(logits.shape[1]))
    cost = quality_focal_loss(logits.expand_as(wanted), wanted).sum(2) + 10 ** (distance - rules.SOFT_RADIUS)
    cost = (cost - rules.IOU_WEIGHT * (iou + rules.LEAST_IOU).log()).masked_fill(~is_open, math.inf)
    count = iou.topk(rules.MOST_POINTS).values.sum(1, keepdim=True).long().clamp(min=1)
    is_chosen = is_open & (cost.argsort(stable=True).argsort() < count)
    owner = torch.where(is_chosen.sum(0) > 1, cost.argmin(0), is_chosen.long().argmax(0))
    return owner, iou.gather(0, owner[None])[0] * is_chosen.any(0)
