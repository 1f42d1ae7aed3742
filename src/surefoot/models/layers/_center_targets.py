"""What the cells of CenterPoint's maps learn, for all objects at once, and the losses of its heatmaps."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot.ops._heatmaps import draw_heatmaps

_LEAST_RADIUS, _OVERLAP = 2, 0.1
_LEAST_PROBABILITY = 1e-4
_LEAST_QUALITY = 0.25  # Of an object's own cell, so that objects are found before their boxes fit.
_SPARE_CELLS_APART = 5


class Peaks(NamedTuple):
    """Which of `(B, G)` objects are `real` and on the map, their `(x, y)` cells, and the heatmaps."""

    real: Tensor
    cells: Tensor
    heatmaps: Tensor


def draw_peaks(centres: Tensor, sides: Tensor, labels: Tensor, shape: torch.Size) -> Peaks:
    """From `(B, G, 2)` centres and sides in cells, for maps of `(height, width, classes)`."""
    height, width, _ = shape
    real = (labels >= 0) & (sides > 0).all(-1) & (centres > -1).all(-1)
    real &= (centres[..., 0] < width) & (centres[..., 1] < height)
    # The others are spread out, since in one cell the atomics of their gradients would queue.
    spare = torch.arange(labels.shape[1], device=labels.device) * _SPARE_CELLS_APART
    spare = torch.stack([spare % width, spare // width * _SPARE_CELLS_APART % height], -1)
    cells = torch.where(real[..., None], centres.long(), spare)
    peaks = torch.stack([cells[..., 1], cells[..., 0], labels.where(real, -1), _radii(sides)], -1)
    return Peaks(real, cells, draw_heatmaps(peaks.int(), shape))


def _radii(sides: Tensor) -> Tensor:
    """CornerNet's rule as it was published, in which the third of its three roots is always the least."""
    linear, constant = 2 * _OVERLAP * sides.sum(-1), 16 * _OVERLAP * (1 - _OVERLAP) * sides.prod(-1)
    radii = ((linear.square() + constant).sqrt() - linear) / 2
    return radii.nan_to_num(0).clamp(_LEAST_RADIUS, 2**30).long()


def windows(cells: Tensor, reach: int, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The flat places of the squares around `(..., 2)` cells, kept on the map; and which were on it."""
    steps = torch.arange(-reach, reach + 1, device=cells.device)
    x, y = cells[..., 0, None, None] + steps, cells[..., 1, None, None] + steps[:, None]
    column, row = x.clamp(0, width - 1), y.clamp(0, height - 1)
    return (row * width + column).flatten(-2), ((column == x) & (row == y)).flatten(-2)


def nearness(offsets: Tensor, slots: Tensor, usable: Tensor, is_own: Tensor, slot_count: int) -> Tensor:
    """The `(B, G, window)` fractions of each object's losses that its cells bear.

    A slot, which is a cell of one group, learns only the nearest object. But each object has its own cell.
    """
    squares = (offsets - 0.5).square().sum(-1)
    distances, slots = squares.masked_fill(~usable, math.inf).flatten(1), slots.flatten(1)
    nearest = distances.new_full((len(slots), slot_count), math.inf)
    is_nearest = distances == nearest.scatter_reduce_(1, slots, distances, "amin").gather(1, slots)
    weights = (-squares / 2).exp().where(usable & (is_own | is_nearest.view_as(usable)), 0)
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-6)


def gaussian_focal_loss(logits: Tensor, heatmaps: Tensor) -> Tensor:
    scores = logits.sigmoid().clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    right = torch.where(heatmaps == 1, scores, 1 - scores)
    return -right.log() * (1 - right).square() * torch.where(heatmaps == 1, 1, (1 - heatmaps) ** 4)


def quality_focal_loss(
    logits: Tensor, heatmaps: Tensor, slots: Tensor, iou: Tensor, learns: Tensor, is_own: Tensor
) -> Tensor:
    """Li et al., 2020. The `slots` of `logits` that learn a box learn its IoU. The rest are background."""
    quality = iou.detach().maximum(_LEAST_QUALITY * is_own).where(learns, -1).flatten(1)
    targets = quality.new_full(logits.shape, -1)
    targets.flatten(1).scatter_reduce_(1, slots.flatten(1), quality, "amax")
    weights, targets = torch.where(targets < 0, (1 - heatmaps) ** 4, 1), targets.clamp(min=0)
    return (F.softplus(logits) - logits * targets) * (logits.sigmoid() - targets).square() * weights
