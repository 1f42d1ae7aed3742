"""The overlaps of upright, rotated and 3D boxes."""

import math

import torch
from torch import Tensor

from surefoot import ops
from surefoot._runtime.arguments import FLOATS, check_devices, check_tensor
from surefoot._runtime.declare import kernels
from surefoot.compat._shared.boxes import overlap_from_above, rotated
from surefoot.ops import _boxes, _direct
from surefoot.ops._boxes.checks import result_dtype, run_on_boxes

_MOST_CORNERS = 8  # Of the region that two rectangles share. The boxes' own corners also number 8.


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
    check_tensor("bbox_overlaps", "bboxes1", bboxes1, ("M", 4), FLOATS)
    check_tensor("bbox_overlaps", "bboxes2", bboxes2, (len(bboxes1) if aligned else "N", 4), FLOATS)
    check_devices("bbox_overlaps", bboxes1=bboxes1, bboxes2=bboxes2)
    kernels(_direct.__name__, ious).upright_overlaps(bboxes1, bboxes2, ious, bool(mode), aligned, offset)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    """`ious` is flat. mmrotate passes boxes with scores after them, which mmcv's CPU kernel steps over."""
    op = "box_iou_rotated"
    a, b = rotated(op, "boxes1", boxes1[..., :5]), rotated(op, "boxes2", boxes2[..., :5])
    if aligned or ious.dtype != result_dtype(a, b):
        ious.copy_(
            ops.box_iou_rotated(a, b, aligned=aligned, mode="iof" if mode_flag else "iou").view_as(ious)
        )
        return
    # The matrix may take gigabytes, so the kernel writes it in place.
    check_devices(op, boxes1=a, boxes2=b, ious=ious)
    kernel = kernels(_boxes.__name__, a).pairwise_overlap
    run_on_boxes(kernel, op, ("boxes1", "boxes2"), a, b, bool(mode_flag), ious.view(len(a), len(b)))


def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> None:
    """The shared area, seen from above."""
    overlap_from_above("boxes_overlap_bev", boxes_a, boxes_b, ans_iou)


def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """Nine indices for each polygon: its corners in turn, the first again, and then padding.

    `vertices` are `(B, N, 24, 2)` about their mean: both boxes' corners, then the crossings of their sides.
    The padding is a crossing that `mask` leaves out, which mmcv has set to zero.
    """
    x, y = vertices.detach().unbind(-1)
    order = torch.where(mask, torch.atan2(y, x).remainder(math.tau), math.inf).argsort(dim=-1, stable=True)
    slots, count = torch.arange(mask.shape[-1], device=mask.device), mask.sum(-1, keepdim=True)
    previous = order.gather(-1, (slots - 1).remainder(count.clamp(min=1)))
    gaps = torch.hypot(*(along.gather(-1, order) - along.gather(-1, previous) for along in (x, y)))

    # Boxes that nearly coincide give a corner more than once. The repeats lie nearest the point before them.
    gaps, places = torch.where(slots < count, gaps, 0).topk(_MOST_CORNERS)
    count = (gaps > 0).sum(-1, keepdim=True)
    places = torch.where(gaps > 0, places, len(slots) - 1).sort().values
    slots = slots[: _MOST_CORNERS + 1]
    ring = order.gather(-1, places.gather(-1, slots.remainder(count.clamp(min=1))))
    padding = _MOST_CORNERS + mask[..., _MOST_CORNERS:].int().argmin(-1, keepdim=True)
    return torch.where((slots <= count) & (count >= 3), ring, padding).int()
