"""NMS over a whole batch, with results of a fixed shape."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot.ops._boxes.labels import PADDING
from surefoot.ops._boxes.nms import nms_mask
from surefoot.structures import Detections


def take(values: Tensor, rows: Tensor) -> Tensor:
    """The `(B, K)` rows of `(B, N, ...)` values."""
    rest = values.shape[2:]
    return values.gather(1, rows.view(*rows.shape, *[1] * len(rest)).expand(*rows.shape, *rest))


def best_survivors(
    boxes: Tensor, scores: Tensor, groups: Tensor, alive: Tensor, iou_threshold: float, most: int
) -> tuple[Tensor, Tensor]:
    """Run NMS within each group of each sample.

    Args:
        boxes: `(B, N, 4)`, `(B, N, 5)` or `(B, N, 7)`.
        scores: `(B, N)`.
        groups: `(B, N)` or `(N,)` integers from 0.
        alive: `(B, N)`. The other rows take no part, and may hold anything.

    Returns:
        The `(B, min(most, N))` rows that are kept, best first, and which of them are not padding.
    """
    batch, count, width = boxes.shape
    sample = torch.arange(batch, device=boxes.device)[:, None]
    groups = torch.where(alive, groups * batch + sample, -1)
    scores = scores.masked_fill(~alive, -math.inf)
    # The dead become points in a row. On one spot, each would be compared with all the others.
    places = torch.arange(batch * count, device=boxes.device, dtype=boxes.dtype).view(batch, count, 1)
    points = places.expand(-1, -1, 4) if width == 4 else F.pad(places, (0, width - 1))
    boxes = torch.where(alive[..., None], boxes, points)

    kept = nms_mask(boxes.flatten(0, 1), scores.flatten(), iou_threshold, groups=groups.flatten())
    kept = kept.view(batch, count) & alive
    rows = scores.masked_fill(~kept, -math.inf).argsort(dim=1, descending=True, stable=True)[:, :most]
    return rows, take(kept, rows)


def detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, alive: Tensor, iou_threshold: float, most: int
) -> Detections:
    """The `best_survivors` within each class."""
    rows, real = best_survivors(boxes, scores, labels, alive, iou_threshold, most)
    return Detections(
        take(boxes, rows).masked_fill(~real[..., None], 0),
        take(scores, rows).masked_fill(~real, 0),
        take(labels.expand_as(scores), rows).masked_fill(~real, PADDING),
    )
