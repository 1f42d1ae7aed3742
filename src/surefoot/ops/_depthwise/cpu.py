"""Depthwise convolution on the CPU, by torch's own kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from surefoot._runtime.layout import arithmetic_dtype


@torch.autocast("cpu", enabled=False)
def convolve(
    features: Tensor, weight: Tensor, stride: int, padding: int, dilation: int, output: Tensor
) -> None:
    real = arithmetic_dtype(features)
    output.copy_(F.conv2d(features.to(real), weight.to(real), None, stride, padding, dilation, len(weight)))


def convolve_backward(
    features: Tensor,
    weight: Tensor,
    gradient: Tensor,
    stride: int,
    padding: int,
    dilation: int,
    to_features: Tensor,
) -> Tensor:
    """Returns the weight's gradient."""
    real, geometry = arithmetic_dtype(features), (stride, padding, dilation, len(weight))
    to_features.copy_(conv2d_input(features.shape, weight.to(real), gradient.to(real), *geometry))
    return conv2d_weight(features.to(real), weight.shape, gradient.to(real), *geometry)
