"""Choosing a fixed number of anchors or proposals to train on, and their losses."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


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


def draw(positive: Tensor, negative: Tensor, count: int, positive_share: float) -> Sample:
    """From `(B, N)` masks, up to a share of `count` positives at random, and negatives for the rest."""
    most_positives = min(max(int(count * positive_share), 1), positive.shape[1])
    count = min(count, positive.shape[1])
    luck = torch.rand(positive.shape, device=positive.device)
    positives = luck.masked_fill(~positive, -1).topk(most_positives)
    negatives = luck.masked_fill(~negative, -1).topk(count)
    missing = torch.cat([positives.values, negatives.values], 1) < 0
    slots = missing.byte().argsort(dim=1, stable=True)[:, :count]
    filled = ~missing.gather(1, slots)
    rows = torch.cat([positives.indices, negatives.indices], 1).gather(1, slots)
    return Sample(rows, filled & (slots < most_positives), filled)
