"""The definitions of pooling the points in boxes whose `z` is their centre."""

import torch
from torch import Tensor

from surefoot.ops._points_in_boxes.reference import points_in_boxes


def pool_cells(
    boxes: Tensor, points: Tensor, features: Tensor, grid: tuple[int, int, int], most: int, mean: bool
) -> Tensor:
    members: dict[tuple[int, ...], list[int]] = {}
    for box, point in points_in_boxes(points, boxes).T.nonzero().tolist():
        (x, y, z), yaw = points[point].double() - boxes[box, :3], boxes[box, 6].double()
        local = torch.stack([x * yaw.cos() + y * yaw.sin(), y * yaw.cos() - x * yaw.sin(), z])
        fractions = local / boxes[box, 3:6] + 0.5
        cell = (min(int(each * size), size - 1) for each, size in zip(fractions, grid, strict=True))
        members.setdefault((box, *cell), []).append(point)
    pooled = torch.zeros(len(boxes), *grid, features.shape[1], dtype=torch.float64)
    for index, rows in members.items():
        values = features[rows[:most]].double()
        pooled[index] = values.mean(0) if mean else values.max(0).values
    return pooled


def pool_rows(boxes: Tensor, points: Tensor, features: Tensor, wanted: int) -> Tensor:
    """For one sample."""
    pooled = torch.zeros(len(boxes), wanted, 3 + features.shape[1], dtype=torch.float64)
    for box, inside in enumerate(points_in_boxes(points, boxes).T):
        if inside.any():
            pooled[box] = torch.cat([points, features], 1)[inside].repeat(wanted, 1)[:wanted]
    return pooled
