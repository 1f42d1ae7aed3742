"""The second stage, which classifies each proposal and corrects its box."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.models._detection.suppression import detections, take
from surefoot.models._detection.targets import put_aside
from surefoot.models._rotated.coders import TurnCoder
from surefoot.models._rotated.proposer import Proposals
from surefoot.models._rotated.pyramid import BACKBONE_STRIDES, glorot_initialised, initialise_quietly, pool
from surefoot.models._rotated.sampling import class_crowds, draw
from surefoot.ops import convert_boxes, match_rotated
from surefoot.structures import Detections

_BINS, _SAMPLES_A_BIN = 7, 2
_POSITIVE_IOU, _POSITIVE_SHARE = 0.5, 0.25
_CODER = TurnCoder(shift_weight=10, scale_weight=5, turn_weight=10)


class HeadDesign(NamedTuple):
    """Whether each class predicts its own box, and where the box loss turns from square to linear."""

    box_per_class: bool
    beta: float


class BoxHead(nn.Module):
    """Rotated RoIAlign and two hidden layers. The background is the last class."""

    def __init__(self, width: int, hidden: int, num_classes: int, design: HeadDesign) -> None:
        super().__init__()
        self.design, self.num_classes = design, num_classes
        self.first = glorot_initialised(nn.Linear(_BINS * _BINS * width, hidden))
        self.second = glorot_initialised(nn.Linear(hidden, hidden))
        self.classify = nn.Linear(hidden, num_classes + 1)
        self.regress = nn.Linear(hidden, _CODER.size * (num_classes if design.box_per_class else 1))
        initialise_quietly(self.classify, 0.01)
        initialise_quietly(self.regress, 0.001)

    def forward(self, levels: Sequence[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 `(B, K, classes + 1)` logits and `(B, K, classes, 5)` deltas for `(B, K, 5)` boxes."""
        pooled = pool(levels[: len(BACKBONE_STRIDES)], boxes, _BINS, _SAMPLES_A_BIN)
        hidden = self.second(self.first(pooled.flatten(2)).relu()).relu()
        # In bfloat16, many scores would tie.
        with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
            hidden = hidden.to(self.classify.weight.dtype)
            logits, deltas = self.classify(hidden).float(), self.regress(hidden).float()
        return logits, deltas.unflatten(-1, (-1, _CODER.size)).expand(-1, -1, self.num_classes, -1)

    def losses(
        self, levels: Sequence[Tensor], proposals: Proposals, boxes: Tensor, labels: Tensor, count: int
    ) -> dict[str, Tensor]:
        """Over `count` of each image's proposals. The true boxes count as proposals too."""
        candidates = torch.cat([proposals.boxes, convert_boxes(boxes, "surefoot", "le90")], 1)
        real = torch.cat([proposals.real, labels >= 0], 1)
        matches = match_rotated(boxes, candidates)
        positive = matches.anchor_iou >= _POSITIVE_IOU
        crowd = take(class_crowds(labels, self.num_classes), matches.anchor_target)
        sample = draw(positive, real & ~positive, crowd, count, _POSITIVE_SHARE)
        rois = put_aside(take(candidates, sample.rows), sample.filled)
        owner = take(matches.anchor_target, sample.rows)
        classes = take(labels, owner).clamp(min=0)

        logits, deltas = self(levels, rois)
        truth = classes.masked_fill(~sample.positive, self.num_classes)
        deltas = deltas.take_along_dim(classes[..., None, None], 2).squeeze(2)
        return {
            "class": sample.mean(-F.log_softmax(logits, -1).gather(2, truth[..., None]).squeeze(2)),
            "box": sample.box_loss(deltas, _CODER.encode(take(boxes, owner), rois), self.design.beta),
        }

    def detect(
        self,
        levels: Sequence[Tensor],
        proposals: Proposals,
        least_score: float,
        nms_threshold: float,
        most: int,
    ) -> Detections:
        logits, deltas = self(levels, proposals.boxes)
        # Scores add up to 1, so only so many classes of a proposal can pass.
        possible = math.ceil(1 / max(least_score, 1 / self.num_classes))
        scores, labels = logits.softmax(-1)[..., :-1].topk(min(possible, self.num_classes))
        boxes = _CODER.decode(deltas.take_along_dim(labels[..., None], 2), proposals.boxes[:, :, None])
        alive = proposals.real[..., None] & ~(scores <= least_score)  # NaN goes on, to be reported.
        boxes, scores, labels, alive = (each.flatten(1, 2) for each in (boxes, scores, labels, alive))
        return detections(boxes, scores, labels, alive, nms_threshold, most)
