"""Scores that are gathered a sample at a time, as `surefoot eval` gathers them."""

from surefoot.metrics._average_precision import Box3DAP, DotaAP
from surefoot.metrics._iou import MeanIoU
from surefoot.metrics._kitti import KittiAP
from surefoot.metrics._metric import Metric, Scores

__all__ = ["Box3DAP", "DotaAP", "KittiAP", "MeanIoU", "Metric", "Scores"]
