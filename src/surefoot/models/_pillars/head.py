"""What each anchor predicts, with the losses on that and the detections from it."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.models._detection.suppression import detections, take
from surefoot.models._pillars import coder
from surefoot.models._pillars.anchors import YAWS, Anchors
from surefoot.models._pillars.assignment import assign
from surefoot.structures import Detections

_PRIOR = 0.01  # Every score starts here, so that the background does not swamp the first steps.
_BOX_WEIGHT, _DIRECTION_WEIGHT = 2.0, 0.2
_BOX_BETA = 1 / 9


class Predictions(NamedTuple):
    """`(B, N, classes)` logits, `(B, N, 7)` offsets and `(B, N, 2)` logits, for all N anchors."""

    classes: Tensor
    deltas: Tensor
    directions: Tensor


class Head(nn.Module):
    def __init__(self, channels: int, anchors: Anchors) -> None:
        super().__init__()
        self.anchors = anchors
        self.classify = _predictor(
            channels, anchors.per_cell * len(anchors.classes), -math.log(1 / _PRIOR - 1)
        )
        self.regress = _predictor(channels, anchors.per_cell * 7)
        self.orient = _predictor(channels, anchors.per_cell * 2)

    def forward(self, maps: Tensor) -> Predictions:
        # As one product, the network's largest map is read once, and gets one gradient instead of three.
        layers = (self.classify, self.regress, self.orient)
        weight, bias = torch.cat([each.weight for each in layers]), torch.cat([each.bias for each in layers])
        joined = F.linear(maps.permute(0, 2, 3, 1), weight, bias)
        parts = joined.split([each.out_features for each in layers], -1)
        return Predictions(*(part.unflatten(-1, (self.anchors.per_cell, -1)).flatten(1, 3) for part in parts))

    def losses(self, predictions: Predictions, boxes: Tensor, labels: Tensor) -> dict[str, Tensor]:
        from torchvision.ops import sigmoid_focal_loss

        nearby, learns, positive, counted = assign(self.anchors, boxes, labels)
        count = len(self.anchors.classes)
        own_class = torch.eye(count, device=boxes.device).repeat(1, len(YAWS)).view(-1, count)
        wanted = (positive.unflatten(1, (-1, self.anchors.per_cell))[..., None] * own_class).flatten(1, 2)
        focal = sigmoid_focal_loss(predictions.classes.float(), wanted, alpha=0.25, gamma=2)

        deltas, directions = (
            take(values, nearby.flatten(1)).float().unflatten(1, nearby.shape[1:])
            for values in predictions[1:]
        )
        errors = deltas - coder.encode(self.anchors.boxes(nearby), boxes[:, :, None])
        errors = errors.masked_fill(~learns[..., None], 0)
        errors = torch.cat([errors[..., :6], errors[..., 6:].sin()], -1)
        box = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=_BOX_BETA)
        margins = directions[..., 1] - directions[..., 0]
        direction = F.softplus(torch.where(coder.direction_bins(boxes)[..., None], -margins, margins))

        divisor = self._mean_over_ranks(learns.sum((1, 2)).clamp_(min=1).sum().float()).clamp_(min=1)
        return {
            "class": (focal * counted[..., None]).sum() / divisor,
            "box": _BOX_WEIGHT * box / divisor,
            "direction": _DIRECTION_WEIGHT * (direction * learns).sum() / divisor,
        }

    def detect(
        self, predictions: Predictions, candidates: int, least_score: float, nms_threshold: float, most: int
    ) -> Detections:
        """Each of the best `candidates` anchors offers its box to every class."""
        best = predictions.classes.amax(-1).topk(min(candidates, len(self.anchors))).indices
        logits, deltas, directions = (take(values, best).float() for values in predictions)
        boxes = coder.decode(self.anchors.boxes(best), deltas, directions[..., 1] > directions[..., 0])
        boxes, scores = boxes[:, :, None].expand(*logits.shape, 7).flatten(1, 2), logits.sigmoid().flatten(1)
        labels = torch.arange(scores.shape[1], device=scores.device) % logits.shape[2]
        # NaN stays alive, so that NMS names it and a diverged model does not pass for one that saw nothing.
        return detections(boxes, scores, labels, ~(scores <= least_score), nms_threshold, most)

    def _mean_over_ranks(self, count: Tensor) -> Tensor:
        """With this divisor, the ranks' mean loss is that of their joined batch."""
        if self.training and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            dist.all_reduce(count)
            return count / dist.get_world_size()
        return count


def _predictor(channels: int, outputs: int, bias: float = 0.0) -> nn.Linear:
    layer = nn.Linear(channels, outputs)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.bias, bias)
    return layer
