"""Pooling points in plain torch, over the pairs of a box and a point inside it."""

import torch
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._direct.cpu import ranks_in_groups
from surefoot.ops._points_in_boxes.cpu import fill_batch


def _inside(boxes: Tensor, points: Tensor, from_bottom: bool, margin: float, record: Tensor) -> Tensor:
    """`(B, N, P)` flags."""
    flags = torch.empty(*boxes.shape[:2], points.shape[1], dtype=torch.bool)
    fill_batch(points, boxes, flags.mT, arithmetic_dtype(points), from_bottom, margin, record)
    return flags


@torch.no_grad()
def pool_cells(
    boxes: Tensor, points: Tensor, features: Tensor, winners: Tensor, members: Tensor, pooled: Tensor,
    mean: bool, from_bottom: bool, margin: float, record: Tensor,
) -> None:  # fmt: skip
    box, point = _inside(boxes[None], points[None], from_bottom, margin, record)[0].nonzero().T
    real, grid = arithmetic_dtype(points), torch.tensor(members.shape[1:4])
    centres, sides, yaw = boxes[box].to(real).split(3, 1)
    x, y, z = (points[point].to(real) - centres).split(1, 1)
    local = torch.cat([x * yaw.cos() + y * yaw.sin(), y * yaw.cos() - x * yaw.sin(), z], 1)
    local += sides * torch.tensor([0.5, 0.5, 0 if from_bottom else 0.5])
    i, j, k = (local / (sides / grid)).nan_to_num().clamp(min=0).minimum(grid - 1).long().T
    cell = ((box * grid[0] + i) * grid[1] + j) * grid[2] + k

    members, pooled = members.flatten(0, 3), pooled.flatten(0, 3).zero_()
    slot = ranks_in_groups(cell) + 1
    cell, point, slot = (each[slot < members.shape[1]] for each in (cell, point, slot))
    used, place, counts = cell.unique(return_inverse=True, return_counts=True)
    members[cell, slot], members[used, 0] = point.int(), counts.int()
    values = features[point].to(arithmetic_dtype(features))
    found, places = values.new_zeros(len(used), values.shape[1]), place[:, None].expand_as(values)
    if mean:
        pooled[used] = found.index_add_(0, place, values).div_(counts[:, None]).to(pooled.dtype)
        return
    counted = values > -torch.inf
    found.fill_(-torch.inf).scatter_reduce_(0, places, torch.where(counted, values, -torch.inf), "amax")
    candidates = torch.where(counted & (values == found[place]), point[:, None], len(points))
    first = torch.full(found.shape, len(points)).scatter_reduce_(0, places, candidates, "amin")
    pooled[used] = torch.where(first < len(points), found, 0).to(pooled.dtype)
    winners.flatten(0, 3).fill_(-1)[used] = torch.where(first < len(points), first, -1).int()


@torch.no_grad()
def spread_cells(winners: Tensor, members: Tensor, incoming: Tensor, result: Tensor, mean: bool) -> None:
    winners, members, incoming = (each.flatten(0, 3) for each in (winners, members, incoming))
    if mean:
        cell, slot = (torch.arange(members.shape[1] - 1) < members[:, :1]).nonzero().T
        result.index_add_(0, members[cell, slot + 1], incoming[cell].to(result.dtype) / members[cell, :1])
    else:
        cell, channel = (winners >= 0).nonzero().T
        result.index_put_((winners[cell, channel], channel), incoming[cell, channel].to(result.dtype), True)


@torch.no_grad()
def pool_rows(
    boxes: Tensor, points: Tensor, features: Tensor, pooled: Tensor, empty: Tensor, from_bottom: bool,
    margin: float, record: Tensor,
) -> None:  # fmt: skip
    inside = _inside(boxes, points, from_bottom, margin, record)
    sample, _, point = inside.nonzero().T
    counts = inside.sum(2)
    starts, held = counts.flatten().cumsum(0).view_as(counts) - counts, counts > 0
    pair = starts[held][:, None] + torch.arange(pooled.shape[2]) % counts[held][:, None]
    pooled.zero_()[held] = torch.cat([points, features], 2)[sample[pair], point[pair]].to(pooled.dtype)
    empty.copy_(~held)
