"""`add_layer_norm` by torch's operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype


def forward(
    tokens: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor,
    total: Tensor, normed: Tensor, eps: float,
) -> None:  # fmt: skip
    real = arithmetic_dtype(tokens)
    exact = torch.addcmul(tokens.to(real), scale.to(real), branch)
    total.copy_(exact)
    normed.copy_(F.layer_norm(exact, weight.shape, weight.to(real), bias.to(real), eps))


def backward(
    total: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, of_total: Tensor, of_normed: Tensor,
    of_tokens: Tensor, of_branch: Tensor, sums: Tensor, eps: float,
) -> None:  # fmt: skip
    total, weight, of_normed = (each.to(sums.dtype) for each in (total, weight, of_normed))
    _, mean, inverse = torch.native_layer_norm(total, weight.shape, None, None, eps)
    gradient, sums[1], sums[2] = torch.ops.aten.native_layer_norm_backward(
        of_normed, total, weight.shape, mean, inverse, weight, weight, [True] * 3
    )
    of_tokens.copy_(gradient.add_(of_total))
    of_branch.copy_(gradient * scale)
    sums[0] = (gradient * branch).sum((0, 1))
