"""The definition of a 1x1 convolution."""

import torch
from torch import Tensor


def pointwise_conv(
    features: Tensor, matrix: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    result = torch.einsum("nihw,oi->nohw", features.double(), matrix.double())
    return result + (0 if bias is None else bias[:, None, None]) + (0 if addend is None else addend)
