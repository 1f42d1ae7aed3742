"""The definition of depthwise convolution is torch's."""

import torch.nn.functional as F
from torch import Tensor


def depthwise_conv(features: Tensor, weight: Tensor, stride: int, padding: int, dilation: int) -> Tensor:
    return F.conv2d(features.double(), weight.double(), None, stride, padding, dilation, len(weight))
