"""spconv's voxel generators, and the arrays of `cumm.tensorview` that they take and give."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot import ops
from surefoot._runtime.arguments import FLOATS, check_tensor
from surefoot.compat._mmcv.voxels import fitted_grid

__all__ = ["Point2VoxelCPU3d", "PointToVoxel", "from_numpy", "gather_features_by_pc_voxel_id"]


class TensorView:
    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape = array, list(array.shape)

    def numpy(self) -> np.ndarray:
        return self._array

    numpy_view = numpy


def from_numpy(array: np.ndarray) -> TensorView:
    return TensorView(array)


class PointToVoxel:
    def __init__(
        self, vsize_xyz: Sequence[float], coors_range_xyz: Sequence[float], num_point_features: int,
        max_num_voxels: int, max_num_points_per_voxel: int, device: Any = "cpu",
    ) -> None:  # fmt: skip
        self._given = tuple(map(float, vsize_xyz)), tuple(map(float, coors_range_xyz))
        size, low, high = fitted_grid(*self._given, False)
        self.grid_size = [
            round((end - start) / side) for side, start, end in zip(size, low, high, strict=True)
        ][::-1]
        self.num_point_features, self.device = num_point_features, torch.device(device)
        self.max_num_voxels, self.max_num_points_per_voxel = max_num_voxels, max_num_points_per_voxel

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        """Voxels, their `(z, y, x)` cells, and their counts."""
        voxels, cells, counts = self._voxelize(pc, self.max_num_points_per_voxel)
        if empty_mean:
            is_empty = torch.arange(voxels.shape[1], device=pc.device) >= counts[:, None]
            voxels = torch.where(
                is_empty[..., None], voxels.sum(1, keepdim=True) / counts[:, None, None], voxels
            )
        return voxels.float(), cells.flip(1), counts

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        return *self(pc, clear_voxels, empty_mean), self._voxelize(pc, None).point_voxels

    def _voxelize(self, pc: Tensor, max_points: int | None) -> Any:
        check_tensor(type(self).__name__, "points", pc, ("P", self.num_point_features), FLOATS)
        size, low, high = fitted_grid(*self._given, pc.dtype == torch.float64)
        return ops.voxelize(pc.detach(), size, (*low, *high), max_points, self.max_num_voxels)


class Point2VoxelCPU3d(PointToVoxel):
    def point_to_voxel(self, points: TensorView, clear_voxels: bool = True) -> tuple[TensorView, ...]:
        return tuple(
            TensorView(each.numpy()) for each in self(torch.from_numpy(np.ascontiguousarray(points.numpy())))
        )


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    last = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, last])[pc_voxel_id.to(last.device)]
