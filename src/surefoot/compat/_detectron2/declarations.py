"""`torch.ops.detectron2`. It is declared as soon as torch loads, and imports our operators on first use."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

_SCHEMAS = {
    "box_iou_rotated": "(Tensor boxes1, Tensor boxes2) -> Tensor",
    "nms_rotated": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "roi_align_rotated_forward": (
        "(Tensor input, Tensor rois, float spatial_scale, int pooled_height, int pooled_width, "
        "int sampling_ratio) -> Tensor"
    ),
    "roi_align_rotated_backward": (
        "(Tensor grad, Tensor rois, float spatial_scale, int pooled_height, int pooled_width, "
        "int batch_size, int channels, int height, int width, int sampling_ratio) -> Tensor"
    ),
}
_libraries: list[torch.library.Library] = []  # Operators last only as long as their library.


def declare() -> None:
    library = torch.library.Library("detectron2", "FRAGMENT")
    _libraries.append(library)
    for name, schema in _SCHEMAS.items():
        library.define(name + schema)
        for dispatch_key in ("CPU", "CUDA"):
            library.impl(name, _on_first_use(name), dispatch_key)


def _on_first_use(name: str) -> Callable[..., torch.Tensor]:
    def call(*arguments: Any) -> torch.Tensor:
        return getattr(import_module(f"{__package__}.rotated"), name)(*arguments)

    return call
