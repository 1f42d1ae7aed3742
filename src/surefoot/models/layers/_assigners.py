"""From padded ground truth to training targets: checking it, assigning it to anchors, and sampling those.

Shapes never depend on values, so nothing waits for the GPU.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, INTEGERS, bad_argument, check_devices, check_tensor
from surefoot.errors import InputError
from surefoot.models.layers._anchors import YAWS, AnchorGenerator3D
from surefoot.ops import match_rotated
from surefoot.ops._boxes.labels import PADDING, checked_labels
from surefoot.ops._points_in_boxes.checked import checked_cuboids

_FAR_OUTSIDE = -1e5
_CLAIMED = 0x7F000000  # Above the bits of any IoU.


def check_together(source: str, boxes: object, labels: object) -> None:
    if (boxes is None) != (labels is None):
        hint = "Pass both for the losses, or neither for detections."
        raise InputError("boxes and labels go together", source=source, hint=hint)


def checked_targets(
    source: str, boxes: Tensor, labels: Tensor, batch: int, width: int, num_classes: int
) -> tuple[Tensor, Tensor]:
    """`(batch, G, width)` float32 boxes and `(batch, G)` int64 labels, with G at least 1.

    Whatever the rows of padding held, they are `put_aside`.
    """
    check_tensor(source, "boxes", boxes, (batch, "G", width), FLOATS)
    check_tensor(source, "labels", labels, boxes.shape[:2], INTEGERS)
    check_devices(source, boxes=boxes, labels=labels)
    boxes, labels = boxes.detach().float(), checked_labels(labels, num_classes, source)
    if boxes.shape[1] == 0:
        boxes, labels = boxes.new_zeros(batch, 1, width), labels.new_full((batch, 1), PADDING)
    return put_aside(boxes, labels != PADDING), labels


def checked_targets_3d(
    source: str, boxes: Tensor, labels: Tensor, batch: int, num_classes: int, velocity: bool
) -> tuple[Tensor, Tensor]:
    """`checked_targets`, with the boxes' values checked too. A velocity that is not finite is unknown."""
    boxes, labels = checked_targets(source, boxes, labels, batch, 7 + 2 * velocity, num_classes)
    cuboids = checked_cuboids(boxes[..., :7].contiguous(), source)
    return torch.cat([cuboids, boxes[..., 7:]], -1) if velocity else cuboids, labels


def mean_over_ranks(count: Tensor, training: bool) -> Tensor:
    """With this divisor, the ranks' mean loss is that of their joined batch."""
    if training and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(count)
        return count / dist.get_world_size()
    return count


def with_total(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"loss": torch.stack(list(losses.values())).sum(), **losses}


def put_aside(boxes: Tensor, real: Tensor) -> Tensor:
    """Turn the boxes that are not `real` into points far outside the scene, which every kernel skips."""
    point = F.pad(boxes.new_full((2,), _FAR_OUTSIDE), (0, boxes.shape[-1] - 2))
    return torch.where(real[..., None], boxes, point)


@dataclass(frozen=True)
class MaxIoUAssigner:
    """Gives each anchor to the ground-truth box that it overlaps most, without building the IoU matrix.

    Attributes:
        positive_iou: An anchor is positive from this IoU.
        negative_iou: Below this, one that is not positive is negative. The rest are ignored.
        match_low_quality: Also make each box's best anchors positive, however little they overlap it.

    Example:
        >>> boxes = torch.tensor([[[10.0, 10, 8, 8, 0], [50, 10, 2, 2, 0]]])
        >>> anchors = torch.tensor([[10.0, 10, 8, 8, 0], [30, 10, 8, 8, 0], [50, 10, 8, 8, 0]])
        >>> index, positive, negative = MaxIoUAssigner(0.7, 0.3, match_low_quality=True)(boxes, anchors)
        >>> index[positive].tolist(), negative.tolist()
        ([0, 1], [[False, True, False]])
    """

    positive_iou: float
    negative_iou: float
    match_low_quality: bool = False

    def __post_init__(self) -> None:
        if not (0 <= self.negative_iou <= self.positive_iou <= 1 and self.positive_iou > 0):
            allowed = "above 0, at most 1, and no less than negative_iou, itself at least 0"
            raise bad_argument("MaxIoUAssigner", "positive_iou", self.positive_iou, allowed)

    def __call__(self, boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `(B, G, 5)` boxes, padded with boxes of no area, and `(N, 5)` or `(B, N, 5)` anchors.

        Returns:
            The `(B, N)` index of each positive anchor's box, and the masks of positives and negatives.
        """
        matches = match_rotated(boxes, anchors)
        index, positive = matches.anchor_target, matches.anchor_iou >= self.positive_iou
        if self.match_low_quality:
            index = torch.where(positive, index, matches.claimed_by)
            positive, index = index >= 0, index.clamp(min=0)
        if self.negative_iou == self.positive_iou:
            return index, positive, ~positive
        return index, positive, ~positive & (matches.anchor_iou < self.negative_iou)


class Sample(NamedTuple):
    """`(B, S)` slots. Positives come first, then negatives, then the slots that nothing could fill."""

    rows: Tensor
    positive: Tensor
    filled: Tensor

    def mean(self, losses: Tensor) -> Tensor:
        """Of `(B, S)` losses, over the filled slots."""
        return torch.where(self.filled, losses, 0).sum() / self.filled.sum().clamp(min=1)

    def box_loss(self, deltas: Tensor, wanted: Tensor, beta: float) -> Tensor:
        """Smooth L1 on the positives. Elsewhere `wanted` may hold anything, even NaN."""
        wanted = torch.where(self.positive[..., None], wanted, deltas.detach())
        return self.mean(F.smooth_l1_loss(deltas, wanted, reduction="none", beta=beta).sum(-1))


def class_counts(labels: Tensor, num_classes: int) -> Tensor:
    """For each of `(B, G)` objects, how many of its class its image has."""
    bins = labels + 1  # Padding has the first.
    counts = labels.new_zeros(len(labels), num_classes + 1).scatter_add_(1, bins, torch.ones_like(bins))
    return counts.gather(1, bins).float()


def random_sample(
    positive: Tensor, negative: Tensor, class_count: Tensor, count: int, positive_fraction: float
) -> Sample:
    """From `(B, N)` masks, up to a fraction of `count` positives at random, and negatives for the rest.

    A positive's chance is one over its `class_count`, or five harbours among 500 ships would hardly train.
    """
    most_positives = min(max(int(count * positive_fraction), 1), positive.shape[1])
    count = min(count, positive.shape[1])
    waits = torch.empty(positive.shape, device=positive.device).exponential_()
    positives = (waits * class_count).masked_fill_(~positive, math.inf).topk(most_positives, largest=False)
    negatives = waits.masked_fill_(~negative, math.inf).topk(count, largest=False)
    missing = torch.cat([positives.values, negatives.values], 1).isinf()
    slots = missing.byte().argsort(dim=1, stable=True)[:, :count]
    filled = ~missing.gather(1, slots)
    rows = torch.cat([positives.indices, negatives.indices], 1).gather(1, slots)
    return Sample(rows, filled & (slots < most_positives), filled)


class Assignment3D(NamedTuple):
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


def assign_3d(anchors: AnchorGenerator3D, boxes: Tensor, labels: Tensor) -> Assignment3D:
    """Which anchors learn which objects. `boxes` and `labels` are `checked_targets`.

    As in mmdetection3d, IoU is taken from above, after rotating each box to its nearest axis, and only within
    a class. An anchor learns the object that it overlaps most, from its class's positive IoU. An object also
    claims its best anchors, from the negative IoU, and a later object's claim wins.

    Anchors below the negative IoU are all background, so only a small window of them around each object is
    looked at. The work grows with the objects, and not with their product with the anchors.
    """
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
    return Assignment3D(nearby, learns, positive, positive | (best == 0))


def _nearby_overlaps(anchors: AnchorGenerator3D, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the anchors around each object, and their IoUs with it. Axes are (B, G, y, x, yaw)."""
    kinds = classes[..., None] * len(YAWS) + torch.arange(len(YAWS), device=classes.device)
    anchor_sides = _axis_aligned_sides(anchors.kinds()[:, 1:])[kinds][:, :, None, None]
    own_sides = _axis_aligned_sides(boxes[..., 3:])[:, :, None, None, None]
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
    index = (rows * anchors.size[1] + columns) * anchors.per_cell + kinds[:, :, None, None]
    return index.flatten(2), (overlap / union).flatten(2)


def _ends(centres: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    return centres - sides / 2, centres + sides / 2


def _axis_aligned_sides(shapes: Tensor) -> Tensor:
    """The sides along x and y of `(dx, dy, dz, yaw)`, once it is rotated to the nearest axis."""
    yaw = shapes[..., 3:]
    across = (yaw - (yaw / math.pi + 0.5).floor() * math.pi).abs() > math.pi / 4
    return torch.where(across, shapes[..., :2].flip(-1), shapes[..., :2])


def _window(anchors: AnchorGenerator3D, boxes: Tensor, axis: int) -> Tensor:
    """The columns or rows around each object, moved inwards where they would leave the grid."""
    # An IoU of t needs an overlap of t times the longer of the two sides, which bounds the centres' distance.
    reach = max(
        max(anchor.dx, anchor.dy) * max(1 - anchor.negative, (1 / anchor.negative - 1) / 2)
        for anchor in anchors.classes
    )
    radius, count = (
        math.ceil(reach / anchors.cell_size + (0.5 if anchors.aligned else 1)),
        anchors.size[1 - axis],
    )
    length = min(2 * radius + 1, count)
    first = ((boxes[..., axis, None] - anchors.origin[axis]) / anchors.cell_size - radius).clamp_(
        0, count - length
    )
    return first.long() + torch.arange(length, device=boxes.device)
