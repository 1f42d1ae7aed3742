"""The definition of batch normalization with a residual and an activation."""

import torch
import torch.nn.functional as F
from torch import Tensor


def batch_norm_act(
    values: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor, Tensor, Tensor | None] | None = None,
    *,
    training: bool = True,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: Tensor | None = None,
    count: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    real = len(values) if count is None else min(max(int(count), 0), len(values))
    x = values[:real].double().movedim(1, -1)
    if training or running is None:
        rows = x.flatten(0, -2)
        mean = rows.sum(0) / max(len(rows), 1)
        variance = (rows - mean).square().sum(0) / max(len(rows), 1)
    else:
        mean, variance = running[:2]
    x = (x - mean) / (variance + eps).sqrt() * (1 if weight is None else weight)
    x = (x if bias is None else x + bias).movedim(-1, 1)
    x = x if residual is None else x + residual[:real]
    x = x if activation is None else getattr(F, activation)(x)
    x = x if gate is None else x * gate[:real].view(real, -1, *[1] * (x.ndim - 2))
    return torch.cat([x, x.new_zeros(len(values) - real, *x.shape[1:])])
