"""The region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.models._detection.suppression import best_survivors, take
from surefoot.models._detection.targets import put_aside
from surefoot.models._rotated.anchors import Cells, anchor_shapes
from surefoot.models._rotated.coders import Coder, upright_around
from surefoot.models._rotated.pyramid import initialise_quietly, pool
from surefoot.models._rotated.sampling import draw
from surefoot.ops import match_rotated

_POSITIVE_IOU, _NEGATIVE_IOU, _POSITIVE_SHARE = 0.7, 0.3, 0.5
_LEAST_SIDE = 0.01


class ProposerDesign(NamedTuple):
    """What sets one model's proposals apart.

    Attributes:
        angles: Of the anchors, each in three shapes.
        upright: Matching and NMS compare the upright boxes around the rotated ones.
        beta: Where the box loss turns from square to linear.
    """

    angles: tuple[float, ...]
    coder: Coder
    upright: bool
    nms_threshold: float
    beta: float


class Proposals(NamedTuple):
    """`(B, K, 5)` boxes, best first, and which of them are not padding."""

    boxes: Tensor
    real: Tensor


class Proposer(nn.Module):
    """Scores and moves every anchor, with one 3x3 convolution and one linear layer for all levels."""

    shapes: Tensor

    def __init__(self, width: int, anchor_size: float, design: ProposerDesign) -> None:
        super().__init__()
        self.design = design
        self.register_buffer("shapes", anchor_shapes(anchor_size, design.angles))
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.predict = nn.Linear(width, len(self.shapes) * (1 + design.coder.size))
        initialise_quietly(self.conv, 0.01)
        initialise_quietly(self.predict, 0.01)

    @torch.no_grad()
    def forward(self, levels: Sequence[Tensor], cells: Cells, anchors: Tensor, count: int) -> Proposals:
        """The best `count` after NMS among the best `count` of each level."""
        predicted = self.predict_everywhere(levels)
        rows = self._best_of_each_level(predicted[..., 0], levels, cells, count)
        best = take(predicted, rows).float()
        scores, boxes = best[..., 0], self.design.coder.decode(best[..., 1:], anchors[rows])
        alive = ~(boxes[..., 3] < _LEAST_SIDE)
        if self.training:  # The loss shows a divergence, and a loss scaler must be able to skip the step.
            alive &= best.isfinite().all(-1)
        level = cells.level[rows // len(self.shapes)]
        kept, real = best_survivors(
            self._compared(boxes), scores, level, alive, self.design.nms_threshold, count
        )
        return Proposals(put_aside(take(boxes, kept), real), real)

    def losses(
        self,
        levels: Sequence[Tensor],
        cells: Cells,
        anchors: Tensor,
        boxes: Tensor,
        crowds: Tensor,
        count: int,
    ) -> dict[str, Tensor]:
        """Over `count` anchors of each image. A box always gets its best anchors, however poor they are."""
        matches = match_rotated(self._compared(boxes), anchors)
        owner = torch.where(matches.anchor_iou >= _POSITIVE_IOU, matches.anchor_target, matches.claimed_by)
        positive, owner = owner >= 0, owner.clamp(min=0)
        negative = ~positive & (matches.anchor_iou < _NEGATIVE_IOU)
        sample = draw(positive, negative, take(crowds, owner), count, _POSITIVE_SHARE)
        wanted = self.design.coder.encode(take(boxes, take(owner, sample.rows)), anchors[sample.rows])

        predicted = self.predict_at(levels, cells, sample.rows).float()
        objectness = F.binary_cross_entropy_with_logits(
            predicted[..., 0], sample.positive.float(), reduction="none"
        )
        return {
            "objectness": sample.mean(objectness),
            "proposal_box": sample.box_loss(predicted[..., 1:], wanted, self.design.beta),
        }

    def predict_everywhere(self, levels: Sequence[Tensor]) -> Tensor:
        """`(B, anchors, 1 + deltas)`, with the logit first."""
        hidden = (self.conv(maps).relu_().permute(0, 2, 3, 1).flatten(1, 2) for maps in levels)
        return self._by_anchor(torch.cat([self.predict(each) for each in hidden], 1)).flatten(1, 2)

    def predict_at(self, levels: Sequence[Tensor], cells: Cells, rows: Tensor) -> Tensor:
        """The `(B, S)` rows of `predict_everywhere`, from the 3x3 cells around each.

        The loss reads a few hundred anchors, so this spares it a backward pass over all the others.
        """
        own = cells.at(rows // len(self.shapes))
        windows = torch.cat([own.place + 0.5, torch.full_like(own.place, 3)], -1) * own.stride
        patches = pool(levels, F.pad(windows, (0, 1)), 3, 1, own.level)
        # Pooling repeats a map's edge, where the convolution reads zeros.
        around = own.place[..., None] + torch.arange(-1, 2, device=rows.device)
        in_columns, in_rows = ((around >= 0) & (around < own.extent[..., None])).unbind(-2)
        patches = patches * (in_rows[..., :, None, None] & in_columns[..., None, :, None])
        hidden = F.linear(patches.flatten(2), self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias)
        predicted = self._by_anchor(self.predict(hidden.relu()))
        return predicted.take_along_dim((rows % len(self.shapes))[..., None, None], 2).squeeze(2)

    def _best_of_each_level(
        self, logits: Tensor, levels: Sequence[Tensor], cells: Cells, count: int
    ) -> Tensor:
        """One sort serves all levels, since its keys keep them apart."""
        each = len(self.shapes)
        squashed = F.softsign(logits.double()).nan_to_num_(1.0).unflatten(1, (-1, each))
        order = (4 * cells.level[:, None] - squashed).flatten(1).argsort(dim=1, stable=True)
        by_level = order.split([maps.shape[2] * maps.shape[3] * each for maps in levels], 1)
        return torch.cat([rows[:, :count] for rows in by_level], 1)

    def _by_anchor(self, predicted: Tensor) -> Tensor:
        return predicted.unflatten(-1, (len(self.shapes), 1 + self.design.coder.size))

    def _compared(self, boxes: Tensor) -> Tensor:
        return upright_around(boxes) if self.design.upright else boxes
