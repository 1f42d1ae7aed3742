"""OpenPCDet's `pointnet2_batch_cuda`. Its functions are mmcv's, after sizes that the tensors also tell."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from surefoot.compat._mmcv import pointnet as mmcv

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]


def _after(sizes: int, function: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        function(*arguments[sizes:])

    return call


def ball_query_wrapper(
    _batch: int, _points: int, _queries: int, radius: float, _k: int, queries: Tensor, points: Tensor,
    indices: Tensor,
) -> None:  # fmt: skip
    mmcv.ball_query_forward(queries, points, indices, min_radius=0, max_radius=radius)


farthest_point_sampling_wrapper = _after(3, mmcv.furthest_point_sampling_forward)
gather_points_wrapper = _after(4, mmcv.gather_points_forward)
gather_points_grad_wrapper = _after(4, mmcv.gather_points_backward)
group_points_wrapper = _after(5, mmcv.group_points_forward)
group_points_grad_wrapper = _after(5, mmcv.group_points_backward)
three_nn_wrapper = _after(3, mmcv.three_nn_forward)
three_interpolate_wrapper = _after(4, mmcv.three_interpolate_forward)
three_interpolate_grad_wrapper = _after(4, mmcv.three_interpolate_backward)
