"""The definition of a convolution and the batch normalization after it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from surefoot.ops._batch_norm.reference import batch_norm_act


def widen_and_normalize(
    features: Tensor,
    kernel: Tensor,
    *norm: Any,
    stride: int = 1,
    padding: tuple[int, int] = (0, 0),
    **options: Any,
) -> Tensor:
    wide = F.conv2d(F.pad(features.double(), padding * 2), kernel.double(), None, stride)
    return batch_norm_act(wide, *norm, **options)
