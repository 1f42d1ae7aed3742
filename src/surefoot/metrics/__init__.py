"""Scores that are gathered a sample at a time, as `surefoot eval` gathers them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.metrics._average_precision import Box3DAP, DotaAP
    from surefoot.metrics._coco import CocoAP
    from surefoot.metrics._iou import MeanIoU
    from surefoot.metrics._kitti import KittiAP
    from surefoot.metrics._metric import Metric, Scores

__all__ = ["Box3DAP", "CocoAP", "DotaAP", "KittiAP", "MeanIoU", "Metric", "Scores"]

# Loaded on first use, so that `surefoot score coco` does not wait for torch.
_HOMES = {
    "Box3DAP": "_average_precision",
    "CocoAP": "_coco",
    "DotaAP": "_average_precision",
    "KittiAP": "_kitti",
    "MeanIoU": "_iou",
    "Metric": "_metric",
    "Scores": "_metric",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
