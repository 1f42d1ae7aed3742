"""Choosing a fixed number of anchors or proposals to train on, and their losses."""

import math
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


def class_crowds(labels: Tensor, num_classes: int) -> Tensor:
    """For each of `(B, G)` objects, how many of its class its image has."""
    bins = labels + 1  # Padding has the first.
    counts = labels.new_zeros(len(labels), num_classes + 1).scatter_add_(1, bins, torch.ones_like(bins))
    return counts.gather(1, bins).float()


def draw(positive: Tensor, negative: Tensor, crowd: Tensor, count: int, positive_share: float) -> Sample:
    """From `(B, N)` masks, up to a share of `count` positives at random, and negatives for the rest.

    A positive's chance is one over its `crowd`, or five harbours among 500 ships would hardly ever train.
    """
    most_positives = min(max(int(count * positive_share), 1), positive.shape[1])
    count = min(count, positive.shape[1])
    waits = torch.empty(positive.shape, device=positive.device).exponential_()
    positives = (waits * crowd).masked_fill_(~positive, math.inf).topk(most_positives, largest=False)
    negatives = waits.masked_fill_(~negative, math.inf).topk(count, largest=False)
    missing = torch.cat([positives.values, negatives.values], 1).isinf()
    slots = missing.byte().argsort(dim=1, stable=True)[:, :count]
    filled = ~missing.gather(1, slots)
    rows = torch.cat([positives.indices, negatives.indices], 1).gather(1, slots)
    return Sample(rows, filled & (slots < most_positives), filled)
