"""Points in 3D boxes whose `z` is their bottom."""

import torch
from torch import Tensor

from surefoot import ops
from surefoot._runtime.arguments import FLOATS, check_tensor
from surefoot._runtime.layout import arithmetic_dtype

_NOWHERE = 1e30


def points_in_boxes_part_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor
) -> None:
    for boxes, points, first in zip(
        _centred(boxes_tensor), pts_tensor, box_idx_of_points_tensor, strict=True
    ):
        first.copy_(ops.first_box_of_points(points, boxes))


def points_in_boxes_all_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor
) -> None:
    for boxes, points, flags in zip(
        _centred(boxes_tensor), pts_tensor, box_idx_of_points_tensor, strict=True
    ):
        flags.copy_(ops.points_in_boxes(points, boxes))


def points_in_boxes_cpu_forward(boxes_tensor: Tensor, pts_tensor: Tensor, pts_indices_tensor: Tensor) -> None:
    points_in_boxes_all_forward(boxes_tensor[None], pts_tensor[None], pts_indices_tensor.T[None])


def _centred(boxes: Tensor) -> Tensor:
    """In mmcv the top and bottom belong to a box and its walls do not, so they move in by the least step."""
    check_tensor("points_in_boxes", "boxes", boxes, ("B", "T", 7), FLOATS)
    ours = boxes.detach().to(arithmetic_dtype(boxes), copy=True)
    z, walls, sides = ours[..., 2], ours[..., 3:5], ours[..., 3:6]
    walls.copy_(torch.where(walls.isfinite(), walls.nextafter(walls - walls.abs() - 1), walls))
    z.add_(ours[..., 5].nan_to_num(0, 0, 0), alpha=0.5).masked_fill_((sides < 0).any(-1), _NOWHERE)
    sides.clamp_(min=0)
    return ours
