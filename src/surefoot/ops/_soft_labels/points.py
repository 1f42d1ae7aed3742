"""RTMDet's points, and the boxes and costs that it predicts at them, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

STRIDES = (8, 16, 32)
REACH, SOFT_RADIUS = 5, 3  # In strides.
MOST_POINTS, IOU_WEIGHT, LEAST_IOU = 13, 3, 1e-7
MOST_LOG_DISTANCE = 10


def grid_points(rows: int, columns: int, device: torch.device) -> Tensor:
    """`(N, 3)`: the x and y of each cell's top left corner, and its stride, for this coarsest level."""
    levels = []
    for stride in STRIDES:
        scale = STRIDES[-1] // stride
        down, across = (torch.arange(count * scale, device=device).float() for count in (rows, columns))
        y, x = torch.meshgrid(down, across, indexing="ij")
        levels.append(torch.stack([x, y, torch.ones_like(x)], -1).flatten(0, 1) * stride)
    return torch.cat(levels)


def decode(raw: Tensor, points: Tensor, exponential: bool) -> Tensor:
    """`(cx, cy, w, h, theta)`, from distances to the left, top, right and bottom sides, and any angle."""
    distances, angle = raw[..., :4], raw[..., 4:]
    if exponential:
        distances = distances.clamp(max=MOST_LOG_DISTANCE).exp()
    before, after = (distances * points[..., 2:]).split(2, -1)
    shift = (after - before) / 2
    if raw.shape[-1] == 4:
        angle = torch.zeros_like(raw[..., :1])
    else:
        shift = shift * angle.cos() + torch.cat([-shift[..., 1:], shift[..., :1]], -1) * angle.sin()
    return torch.cat([points[..., :2] + shift, before + after, angle], -1)


def predicted_boxes(raw: Tensor, rows: int, columns: int, exponential: bool) -> Tensor:
    """Those of all points, as they are trained: finite, and with no negative side."""
    boxes = decode(raw.nan_to_num(0, 0, 0), grid_points(rows, columns, raw.device), exponential)
    return torch.cat([boxes[..., :2], boxes[..., 2:4].abs(), boxes[..., 4:]], -1)


def quality_focal_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return entropy * (logits.sigmoid() - wanted).square()
