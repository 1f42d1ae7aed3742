"""The definition of the fused convolution."""

import torch.nn.functional as F
from torch import Tensor


def fused_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    geometry: tuple[int, int, int] = (1, 0, 1),
    activation: str | None = None,
) -> Tensor:
    total = F.conv2d(features, weight, bias, *geometry, features.shape[1] // weight.shape[1])
    total = total if residual is None else total + residual
    return getattr(F, activation)(total) if activation else total
