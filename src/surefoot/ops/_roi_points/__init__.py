"""Pooling the points in 3D boxes, as Part-A2 and PointRCNN do, into the caller's tensors.

What lies in a box is as in `_points_in_boxes.foreign.fill`, whose `from_bottom` and `margin` these take.
"""

from functools import partial

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, bad_argument, check_devices, check_tensor
from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels
from surefoot.ops._points_in_boxes.foreign import explain_box

_INT32 = (torch.int32,)


def pool_cells(
    op: str, boxes: Tensor, points: Tensor, features: Tensor, winners: Tensor, members: Tensor,
    pooled: Tensor, mean: bool, from_bottom: bool, margin: float = 0,
) -> None:  # fmt: skip
    """Cut each box into cells, and put the maximum or mean of each one's features in `(N, X, Y, Z, C)`.

    `members` is `(N, X, Y, Z, K)` zeros. A cell's row gets a count, and then its first `K - 1` points, which
    alone are pooled. For a maximum, `winners` gets its first point, or -1. An empty cell gives 0.
    """
    check_tensor(op, "rois", boxes, ("N", 7), FLOATS)
    check_tensor(op, "pts", points, ("P", 3), FLOATS)
    check_tensor(op, "pts_feature", features, (points.shape[0], "C"), FLOATS)
    check_tensor(op, "output", pooled, (boxes.shape[0], "X", "Y", "Z", features.shape[1]), FLOATS)
    _check_cells(op, winners, members, pooled)
    check_devices(op, rois=boxes, pts=points, pts_feature=features, output=pooled)
    _check_dense(op, pooled)
    inputs = (each.contiguous() for each in (boxes, points, features))
    kernel, explain = kernels(__name__, points).pool_cells, partial(explain_box, op, (1, *boxes.shape))
    run_checked(kernel, points.device, explain, *inputs, winners, members, pooled, mean, from_bottom, margin)


def spread_cells(
    op: str, winners: Tensor, members: Tensor, incoming: Tensor, result: Tensor, mean: bool
) -> None:
    """Add the gradient of `pool_cells`' features to the `(P, C)` result."""
    check_tensor(op, "grad_out", incoming, ("N", "X", "Y", "Z", "C"), FLOATS)
    check_tensor(op, "grad_in", result, ("P", incoming.shape[4]), FLOATS)
    _check_cells(op, winners, members, incoming)
    check_devices(op, grad_out=incoming, grad_in=result)
    sums = (result.float() if result.element_size() < 4 else result).contiguous()
    kernels(__name__, result).spread_cells(winners, members, incoming.contiguous(), sums, mean)
    if sums is not result:
        result.copy_(sums)


def pool_rows(
    op: str, points: Tensor, boxes: Tensor, features: Tensor, pooled: Tensor, empty: Tensor,
    from_bottom: bool, margin: float = 0,
) -> None:  # fmt: skip
    """Fill `(B, N, K, 3 + C)` with each box's first points and their features, repeated in a cycle.

    A box with no point gets zeros, and 1 in the `(B, N)` `empty`.
    """
    check_tensor(op, "boxes3d", boxes, ("B", "N", 7), FLOATS)
    check_tensor(op, "points", points, (boxes.shape[0], "P", 3), FLOATS)
    check_tensor(op, "point_features", features, (*points.shape[:2], "C"), FLOATS)
    check_tensor(op, "output", pooled, (*boxes.shape[:2], "K", 3 + features.shape[2]), FLOATS)
    check_tensor(op, "empty_flag", empty, boxes.shape[:2], _INT32)
    check_devices(op, points=points, boxes3d=boxes, point_features=features, output=pooled, empty_flag=empty)
    _check_dense(op, pooled, empty)
    inputs = (each.contiguous() for each in (boxes, points, features))
    kernel, explain = kernels(__name__, points).pool_rows, partial(explain_box, op, boxes.shape)
    run_checked(kernel, points.device, explain, *inputs, pooled, empty, from_bottom, margin)


def _check_cells(op: str, winners: Tensor, members: Tensor, pooled: Tensor) -> None:
    check_tensor(op, "argmax", winners, pooled.shape, _INT32)
    check_tensor(op, "pts_idx_of_voxels", members, (*pooled.shape[:4], "K"), _INT32)
    check_devices(op, output=pooled, argmax=winners, pts_idx_of_voxels=members)
    _check_dense(op, winners, members)
    if 0 in members.shape[1:]:
        sizes = tuple(members.shape[1:])
        raise bad_argument(op, "out_size and max_pts_per_voxel", sizes, "at least 1")


def _check_dense(op: str, *results: Tensor) -> None:
    for result in results:
        if not result.is_contiguous():
            raise bad_argument(op, "output", f"of strides {result.stride()}", "contiguous")
