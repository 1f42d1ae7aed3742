"""The box operators on the CPU, in float64."""

from surefoot.ops._boxes.cpu_gradient import aligned_overlap_backward
from surefoot.ops._boxes.cpu_iou import aligned_overlap, pairwise_overlap
from surefoot.ops._boxes.cpu_matching import match
from surefoot.ops._boxes.cpu_nms import suppress, survivors

__all__ = [
    "aligned_overlap",
    "aligned_overlap_backward",
    "match",
    "pairwise_overlap",
    "suppress",
    "survivors",
]
