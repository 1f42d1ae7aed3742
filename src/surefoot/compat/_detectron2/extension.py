"""The names in `detectron2._C`. Releases up to 0.6 look for the rotated operators here too."""

import torch

from surefoot.compat._detectron2.rotated import (
    box_iou_rotated,
    nms_rotated,
    roi_align_rotated_backward,
    roi_align_rotated_forward,
)
from surefoot.compat._shared.build_facts import get_compiler_version, get_cuda_version
from surefoot.compat._shared.deform_conv import (
    deform_conv_backward_input,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from surefoot.compat._shared.deform_conv import deform_conv_backward_parameters as deform_conv_backward_filter
from surefoot.compat._stand_ins import absent_operators

__getattr__ = absent_operators("detectron2._C")

__all__ = [
    "__getattr__",
    "box_iou_rotated",
    "deform_conv_backward_filter",
    "deform_conv_backward_input",
    "deform_conv_forward",
    "get_compiler_version",
    "get_cuda_version",
    "has_cuda",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "nms_rotated",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
]


def has_cuda() -> bool:
    return torch.version.cuda is not None
