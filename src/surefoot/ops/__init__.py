"""Operators with a Triton kernel for GPUs and a threaded kernel for CPUs."""

from surefoot.ops._resize import resize_bilinear
from surefoot.ops._segmentation.evaluation import resize_argmax, resize_confusion_matrix
from surefoot.ops._segmentation.loss import LossStats, resize_cross_entropy, resize_cross_entropy_with_stats

__all__ = [
    "LossStats",
    "resize_argmax",
    "resize_bilinear",
    "resize_confusion_matrix",
    "resize_cross_entropy",
    "resize_cross_entropy_with_stats",
]
