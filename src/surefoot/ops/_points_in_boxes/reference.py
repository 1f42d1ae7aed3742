"""The definition of a point lying in a box."""

import torch
from torch import Tensor


def points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    return clearance(points, boxes) >= 0


def first_box_of_points(points: Tensor, boxes: Tensor) -> Tensor:
    inside = points_in_boxes(points, boxes)
    boxes_before = (inside.cumsum(1) == 0).sum(1)
    return torch.where(inside.any(1), boxes_before, -1)


def clearance(points: Tensor, boxes: Tensor) -> Tensor:
    """`(P, B)`: how far each point is behind the nearest face's plane. It is negative outside."""
    axes = boxes.shape[1] // 2
    centres, sides, angles = boxes.double().split([axes, axes, 1], dim=1)
    x, y, *z = (points[:, None, :axes].double() - centres).unbind(2)
    cos, sin = angles.cos().T, angles.sin().T
    local = torch.stack([x * cos + y * sin, y * cos - x * sin, *z], dim=2)
    return (sides / 2 - local.abs()).amin(2)
