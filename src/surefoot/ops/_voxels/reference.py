"""The definition of voxelizing, one point at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._voxels.clouds import checked_batch
from surefoot.ops._voxels.grid import Grid, checked_grid


def voxelize(
    points: Tensor | Sequence[Tensor],
    voxel_size: Any,
    point_range: Any,
    max_points: int | None = None,
    max_voxels: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    grid = checked_grid("voxelize", voxel_size, point_range)
    alone = isinstance(points, Tensor) and points.ndim == 2
    joined = (points.flatten(0, -2) if isinstance(points, Tensor) else torch.cat(list(points))).detach()
    members: dict[tuple[int, ...], list[int]] = {}
    first = 0
    for index, cloud in enumerate([joined] if alone else points):
        own: dict[tuple[int, ...], list[int]] = {}
        for point, cell in enumerate(_cells(cloud.detach(), grid), first):
            if cell is not None:
                own.setdefault((index, *cell), []).append(point)
        members |= dict(list(own.items())[:max_voxels])
        first += len(cloud)

    voxels = joined.new_zeros(len(members), max_points or 0, joined.shape[1])
    rows = torch.full((len(joined),), -1)
    for row, inside in enumerate(members.values()):
        rows[inside], kept = row, inside[: max_points or 0]
        voxels[row, : len(kept)] = joined[kept]
    cells = torch.tensor(list(members), dtype=torch.int32).view(-1, 4)[:, int(alone) :]
    counts = torch.tensor([len(inside[:max_points]) for inside in members.values()], dtype=torch.int32)
    if max_points is not None:
        return voxels, cells, counts
    return rows.view(points.shape[:-1]) if isinstance(points, Tensor) else rows, cells, counts


def voxelize_padded(
    points: Tensor | Sequence[Tensor], voxel_size: Any, point_range: Any, max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch = checked_batch("voxelize_padded", points)
    voxels = batch.new_zeros(len(batch), max_voxels, max_points, batch.shape[2])
    cells = torch.full((len(batch), max_voxels, 4), -1, dtype=torch.int32)
    counts = torch.zeros(len(batch), max_voxels, dtype=torch.int32)
    rows = torch.full(batch.shape[:2], -1)
    for index, cloud in enumerate(batch):
        own_rows, own_cells, _ = voxelize(cloud, voxel_size, point_range, None, max_voxels)
        for row, cell in enumerate(own_cells.tolist()):
            kept = (own_rows == row).nonzero()[:max_points, 0]
            voxels[index, row, : len(kept)], counts[index, row] = cloud[kept], len(kept)
            cells[index, row], rows[index, kept] = torch.tensor([index, *cell]), index * max_voxels + row
    return voxels.flatten(0, 1), cells.flatten(0, 1), counts.flatten(), rows


def _cells(cloud: Tensor, grid: Grid) -> list[list[int] | None]:
    """Rounding is part of the definition: bounds, difference and quotient are each rounded once."""
    real = arithmetic_dtype(cloud)
    xyz = cloud[:, :3].to(real)
    size, low, high = (torch.tensor(values, dtype=real) for values in (grid.size, grid.low, grid.high))
    inside = cloud.isfinite().all(1) & ((low <= xyz) & (xyz < high)).all(1)
    cells = ((xyz - low) / size).floor().long().minimum(torch.tensor(grid.shape) - 1)
    return [cell if kept else None for cell, kept in zip(cells.tolist(), inside.tolist(), strict=True)]
