"""The definition of max pooling is torch's."""

import torch.nn.functional as F
from torch import Tensor


def max_pool(features: Tensor, ceil_mode: bool = False) -> Tensor:
    return F.max_pool2d(features.double(), 3, 2, 1, ceil_mode=ceil_mode)
