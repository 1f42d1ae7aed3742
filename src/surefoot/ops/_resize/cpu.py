"""Bilinear resize on the CPU, where torch's own kernels are fast and repeatable."""

import torch
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype


def resize(features: Tensor, resized: Tensor, align_corners: bool) -> None:
    wide = features.to(arithmetic_dtype(features))
    resized.copy_(torch.ops.aten.upsample_bilinear2d(wide, resized.shape[2:], align_corners))


def resize_backward(gradient: Tensor, gathered: Tensor, align_corners: bool) -> None:
    wide = gradient.to(arithmetic_dtype(gradient))
    backward = torch.ops.aten.upsample_bilinear2d_backward
    gathered.copy_(backward(wide, gradient.shape[2:], gathered.shape, align_corners))
