"""Voxelizing, with mmcv's grid and its `(z, y, x)` cells."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from surefoot import ops
from surefoot._runtime.arguments import FLOATS, bad_argument, check_tensor
from surefoot._runtime.declare import kernels
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.compat._shared.boxes import constant
from surefoot.ops import _direct
from surefoot.ops._voxels.grid import checked_grid

_Numbers = tuple[float, ...]


def hard_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, voxels: Tensor, coors: Tensor,
    num_points_per_voxel: Tensor, voxel_num: Tensor, max_points: int, max_voxels: int, NDim: int = 3,
    deterministic: bool = True,
) -> None:  # fmt: skip
    size, low, high = _grid(points, voxel_size, coors_range)
    found = ops.voxelize(points, size, (*low, *high), max_points, max_voxels)
    count = len(found.counts)
    voxels[:count], coors[:count], num_points_per_voxel[:count] = (
        found.voxels,
        found.cells.flip(1),
        found.counts,
    )
    voxel_num.fill_(count)


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    size, low, high = _grid(points, voxel_size, coors_range)
    grid = constant(size + low + high, arithmetic_dtype(points), points.device)
    kernels(_direct.__name__, points).point_cells(points, grid, coors)


def _grid(points: Tensor, size: Tensor, bounds: Tensor) -> tuple[_Numbers, _Numbers, _Numbers]:
    check_tensor("voxelize", "points", points, ("P", "C"), FLOATS)
    if points.shape[1] < 3:
        raise bad_argument("voxelize", "points", f"{points.shape[1]} wide", "3 or more wide")
    return fitted_grid(tuple(size.tolist()), tuple(bounds.tolist()), points.dtype == torch.float64)


@lru_cache
def fitted_grid(size: _Numbers, bounds: _Numbers, in_float64: bool) -> tuple[_Numbers, _Numbers, _Numbers]:
    """The cells' size, and the lower and upper bounds that keep just the points that mmcv keeps.

    It rounds the number of cells to the nearest, and then tests a point's cell rather than its position.
    """
    grid = checked_grid("voxelize", size, bounds)
    sides, low, high = (np.array(each, np.float32) for each in (grid.size, grid.low, grid.high))
    cells = np.maximum(np.floor(((high - low) / sides).astype(np.float64) + 0.5), 1)
    if in_float64:
        sides, low = sides.astype(np.float64), low.astype(np.float64)
    inside, outside = low, (low + 2 * cells * sides).astype(low.dtype)
    for _ in range(128):
        middle = inside + (outside - inside) / 2
        beyond = (middle - low) / sides >= cells
        inside, outside = np.where(beyond, inside, middle), np.where(beyond, middle, outside)
    return tuple(sides.tolist()), tuple(low.tolist()), tuple(outside.tolist())
