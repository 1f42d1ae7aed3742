"""RTMDet's losses and best boxes in plain torch, for the CPU and exported files. A GPU has fused forms."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot._runtime.hoisting import hoisted
from surefoot.models.layers._assigners import put_aside
from surefoot.models.layers._postprocessing import highest, take
from surefoot.ops import box_iou_rotated, convert_boxes
from surefoot.ops._soft_labels import assign_soft_labels, fused_candidates, fused_sums
from surefoot.ops._soft_labels.points import STRIDES, decode, grid_points, predicted_boxes, quality_focal_loss

__all__ = ["STRIDES", "Candidates", "assign_soft_labels", "best_candidates", "loss_sums"]


class Candidates(NamedTuple):
    """`(B, K)` pairs of a point and a class. Boxes are `(x1, y1, x2, y2)`, or rotated ones in "le90"."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    valid: Tensor
    points: Tensor


def loss_sums(
    logits: Tensor, raw: Tensor, boxes: Tensor, labels: Tensor, owner: Tensor, quality: Tensor,
    size: tuple[int, int], exponential: bool,
) -> Tensor:  # fmt: skip
    """Over all points: the quality focal loss, the quality times 1 - IoU or 1 - GIoU, and the quality."""
    if logits.is_cuda:
        return fused_sums(logits, raw, boxes, labels, owner, quality, size, exponential)
    logits, raw, classes = logits.float(), raw.float(), take(labels, owner).clamp(min=0)
    wanted = torch.zeros_like(logits).scatter_(2, classes[..., None], quality[..., None])
    predicted = predicted_boxes(raw, *size, exponential).flatten(0, 1)
    targets = put_aside(take(boxes, owner), quality > 0).flatten(0, 1)
    if boxes.shape[2] == 5:
        overlap = box_iou_rotated(predicted, targets, aligned=True)
    else:
        overlap = _generalised_iou(_corners(predicted), targets.where(quality.view(-1, 1) > 0, 0))
    # A divergence must show in the loss, where a loss scaler can skip the step, and not as a bad box.
    box = ((1 - overlap) * quality.flatten()).sum() + raw.detach().sum() * 0
    return torch.stack([quality_focal_loss(logits, wanted).sum(), box, quality.sum()])


def best_candidates(
    logits: Tensor, raw: Tensor, most: int, size: tuple[int, int], exponential: bool, threshold: float
) -> Candidates:
    """Those that are `valid` have an area and score over the threshold. NaN is valid, so NMS reports it."""
    if logits.is_cuda:
        return Candidates(*fused_candidates(logits, raw, most, *size, exponential, float(threshold)))
    # The best pairs of a point and a class are all at the best points, so no sort takes every pair.
    rows, classes = highest(logits.amax(2), most), logits.shape[2]
    logits = take(logits, rows).flatten(1)
    pairs = highest(logits, most)
    rows, scores = take(rows, pairs // classes), take(logits, pairs).float().sigmoid()
    boxes = decode(take(raw, rows).float(), hoisted(grid_points, *size, raw.device)[rows], exponential)
    valid = ~((scores <= threshold) | (boxes[..., 2:4] <= 0).any(2))
    boxes = _corners(boxes) if raw.shape[2] == 4 else convert_boxes(boxes, "surefoot", "le90")
    return Candidates(boxes, scores, pairs % classes, valid, rows)


def _corners(boxes: Tensor) -> Tensor:
    centre, reach = boxes[..., :2], boxes[..., 2:4] / 2
    return torch.cat([centre - reach, centre + reach], -1)


def _generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    (low, high), (start, end) = a.split(2, -1), b.split(2, -1)
    shared = _area((high.minimum(end) - low.maximum(start)).clamp(min=0))
    union = (_area(high - low) + _area(end - start) - shared).clamp(min=1e-7)
    return shared / union + union / _area(high.maximum(end) - low.minimum(start)).clamp(min=1e-7) - 1


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]  # The gradient of `prod` looks for zeros first.
