"""The box operators on a GPU."""

from surefoot.ops._boxes.gpu_gradient import aligned_overlap_backward
from surefoot.ops._boxes.gpu_iou import aligned_overlap, pairwise_overlap
from surefoot.ops._boxes.gpu_matching import match
from surefoot.ops._boxes.gpu_nms import best_survivors, suppress, survivors

__all__ = [
    "aligned_overlap",
    "aligned_overlap_backward",
    "best_survivors",
    "match",
    "pairwise_overlap",
    "suppress",
    "survivors",
]
