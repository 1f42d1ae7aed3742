"""Which anchors learn which objects.

As in mmdetection3d, IoU is taken from above, after turning each box to its nearest axis, and only within a
class. An anchor learns the object that it overlaps most, from its class's positive IoU. An object also claims
its best anchors, from the negative IoU, and a later object's claim wins.

Anchors below the negative IoU are all background, so only a small window of them around each object is looked
at. The work grows with the objects, and not with their product with the anchors.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.models._pillars.anchors import YAWS, Anchors

_CLAIMED = 0x7F000000  # Above the bits of any IoU.


class Assignment(NamedTuple):
    """The `W` anchors around each of `G` objects, and the verdict on all `N` anchors.

    Attributes:
        nearby: `(B, G, W)` indices of anchors.
        learns: `(B, G, W)` whether that anchor learns that object.
        positive: `(B, N)` whether an anchor learns any object.
        counted: `(B, N)` whether it is positive or background. The rest are in doubt.
    """

    nearby: Tensor
    learns: Tensor
    positive: Tensor
    counted: Tensor


def assign(anchors: Anchors, boxes: Tensor, labels: Tensor) -> Assignment:
    """`boxes` and `labels` are `checked_targets`."""
    classes = labels.clamp(min=0)
    nearby, iou = _nearby_overlaps(anchors, boxes, classes)
    positive_iou, negative_iou = anchors.thresholds()[classes].split(1, -1)
    matters = (iou >= negative_iou) & (labels >= 0)[..., None]
    claims = iou == iou.amax(-1, keepdim=True)

    # Each pair bids for its anchor: claims by the later object, then IoUs, then the earlier object.
    order = torch.arange(labels.shape[1], device=labels.device)[:, None]
    strength = iou.view(torch.int32).masked_fill(claims, _CLAIMED).long()
    bids = (strength * 2**32 + torch.where(claims, order, labels.shape[1] - order)) * matters
    flat = nearby.flatten(1)
    best = bids.new_zeros(len(bids), len(anchors)).scatter_reduce_(1, flat, bids.flatten(1), "amax")
    learns = matters & (bids == best.gather(1, flat).view_as(bids)) & (claims | (iou >= positive_iou))
    positive = torch.zeros_like(best).scatter_add_(1, flat, learns.flatten(1).long()) > 0
    return Assignment(nearby, learns, positive, positive | (best == 0))


def _nearby_overlaps(anchors: Anchors, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the anchors around each object, and their IoUs with it. Axes are (B, G, y, x, yaw)."""
    kinds = classes[..., None] * len(YAWS) + torch.arange(len(YAWS), device=classes.device)
    anchor_sides = _upright_sides(anchors.kinds()[:, 1:])[kinds][:, :, None, None]
    own_sides = _upright_sides(boxes[..., 3:])[:, :, None, None, None]
    columns = _window(anchors, boxes, 0)[:, :, None, :, None]
    rows = _window(anchors, boxes, 1)[:, :, :, None, None]

    shared, anchor_spans, own_spans = [], [], []
    for axis, centres in enumerate((anchors.xs()[columns], anchors.ys()[rows])):
        low, high = _ends(centres, anchor_sides[..., axis])
        own_low, own_high = _ends(boxes[:, :, axis, None, None, None], own_sides[..., axis])
        shared.append((high.minimum(own_high) - low.maximum(own_low)).clamp_(min=0))
        anchor_spans.append(high - low)
        own_spans.append(own_high - own_low)
    overlap = shared[0] * shared[1]
    union = own_spans[0] * own_spans[1] + anchor_spans[0] * anchor_spans[1] - overlap
    index = (rows * anchors.shape[0] + columns) * anchors.per_cell + kinds[:, :, None, None]
    return index.flatten(2), (overlap / union).flatten(2)


def _ends(centres: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    return centres - sides / 2, centres + sides / 2


def _upright_sides(shapes: Tensor) -> Tensor:
    """The sides along x and y of `(dx, dy, dz, yaw)`, once it is turned to the nearest axis."""
    yaw = shapes[..., 3:]
    turned = (yaw - (yaw / math.pi + 0.5).floor() * math.pi).abs() > math.pi / 4
    return torch.where(turned, shapes[..., :2].flip(-1), shapes[..., :2])


def _window(anchors: Anchors, boxes: Tensor, axis: int) -> Tensor:
    """The columns or rows around each object, moved inwards where they would leave the grid."""
    # An IoU of t needs an overlap of t times the longer of the two sides, which bounds the centres' distance.
    reach = max(
        max(anchor.dx, anchor.dy) * max(1 - anchor.negative, (1 / anchor.negative - 1) / 2)
        for anchor in anchors.classes
    )
    radius, count = math.ceil(reach / anchors.step + 0.5), anchors.shape[axis]
    length = min(2 * radius + 1, count)
    first = ((boxes[..., axis, None] - anchors.low[axis]) / anchors.step - radius).clamp_(0, count - length)
    return first.long() + torch.arange(length, device=boxes.device)
