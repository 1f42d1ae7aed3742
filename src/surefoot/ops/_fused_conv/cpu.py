"""The fused convolution on a CPU, by torch's own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot.ops._fused_conv import ACTIVATIONS


def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    geometry: tuple[int, int, int],
    activation: int,
    output: Tensor,
) -> None:
    groups = features.shape[1] // weight.shape[1]
    with torch.autocast("cpu", enabled=False):
        total = F.conv2d(features.to(bias.dtype), weight.to(bias.dtype), bias, *geometry, groups)
    total = total if residual is None else total + residual
    output.copy_(getattr(F, name)(total) if (name := ACTIVATIONS[activation]) else total)
