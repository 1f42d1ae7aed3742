"""`iou3d_nms_cuda`: overlaps and NMS of `(N, 7)` boxes, seen from above."""

from functools import partial

from torch import Tensor

from surefoot.compat._shared.boxes import overlap_from_above, rotated, suppress_sorted

__all__ = [
    "boxes_aligned_iou_bev_cpu",
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]

boxes_overlap_bev_gpu = partial(overlap_from_above, "boxes_overlap_bev")
boxes_iou_bev_gpu = boxes_iou_bev_cpu = partial(overlap_from_above, "boxes_iou_bev", iou=True)
boxes_aligned_overlap_bev_gpu = paired_boxes_overlap_bev_gpu = partial(boxes_overlap_bev_gpu, aligned=True)
boxes_aligned_iou_bev_cpu = partial(boxes_iou_bev_cpu, aligned=True)


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The boxes come best first. `keep` is on the CPU, and the result says how much of it is filled."""
    return suppress_sorted(rotated("nms_gpu", "boxes", boxes, 7), keep, threshold)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    return suppress_sorted(rotated("nms_normal_gpu", "boxes", boxes, 7, radians_a_unit=0), keep, threshold)
