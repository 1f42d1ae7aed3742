"""Max pooling on the CPU, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pool(features: Tensor, maxima: Tensor, places: Tensor) -> None:
    windows = F.pad(features, (1, 2, 1, 2), value=-torch.inf).unfold(2, 3, 2).unfold(3, 3, 2)
    best = windows[:, :, : maxima.shape[2], : maxima.shape[3]].flatten(4).max(4)
    maxima.copy_(best.values)
    places.copy_(best.indices)


def pool_backward(gradient: Tensor, places: Tensor, result: Tensor) -> None:
    height, width = gradient.shape[2:]
    padded = gradient.new_zeros(*gradient.shape[:2], 2 * height + 1, 2 * width + 1)
    for place in range(9):
        padded[:, :, place // 3 :: 2, place % 3 :: 2][:, :, :height, :width] += gradient.where(
            places == place, 0
        )
    result.copy_(padded[:, :, 1 : result.shape[2] + 1, 1 : result.shape[3] + 1])
