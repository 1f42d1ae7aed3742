"""Points in 3D boxes whose `z` is their bottom."""

from torch import Tensor

from surefoot.ops._points_in_boxes.foreign import fill


def points_in_boxes_all_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor
) -> None:
    fill("points_in_boxes", pts_tensor, boxes_tensor, box_idx_of_points_tensor, True)


points_in_boxes_part_forward = points_in_boxes_all_forward  # The result's shape tells them apart.


def points_in_boxes_cpu_forward(boxes_tensor: Tensor, pts_tensor: Tensor, pts_indices_tensor: Tensor) -> None:
    points_in_boxes_all_forward(boxes_tensor[None], pts_tensor[None], pts_indices_tensor.T[None])
