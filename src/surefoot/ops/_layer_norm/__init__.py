"""The step between a transformer's layers: scale a branch, add it to the tokens, and normalise them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from surefoot._runtime.arguments import FLOATS, bad_argument, check_devices, check_tensor
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.layout import arithmetic_dtype

_NAME = "add_layer_norm"
MOST_CHANNELS = 8192  # A program holds a whole row.


def add_layer_norm(
    tokens: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`tokens + scale * branch` in the dtype of `tokens`, and its layer norm in that of `branch`.

    Both are `(N, L, C)`, and the others `(C,)`. It takes one pass each way, and no atomics.
    """
    if torch.compiler.is_exporting():
        total = tokens + scale * branch
        return total, F.layer_norm(total, weight.shape, weight, bias, eps)
    check_tensor(_NAME, "tokens", tokens, ("N", "L", "C"), FLOATS)
    check_tensor(_NAME, "branch", branch, tuple(tokens.shape), FLOATS)
    if not 0 < tokens.shape[2] <= MOST_CHANNELS:
        raise bad_argument(_NAME, "tokens", f"of {tokens.shape[2]} channels", f"1 to {MOST_CHANNELS}")
    for name, vector in {"scale": scale, "weight": weight, "bias": bias}.items():
        check_tensor(_NAME, name, vector, (tokens.shape[2],), FLOATS)
    check_devices(_NAME, tokens=tokens, branch=branch, scale=scale, weight=weight, bias=bias)
    return _AddLayerNorm.apply(tokens, branch, scale, weight, bias, float(eps))


def _empty_pair(tokens: Tensor, branch: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return tokens.new_empty(tokens.shape), branch.new_empty(branch.shape)


def _empty_gradients(total: Tensor, branch: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_empty_pair(total, branch), total.new_empty(3, total.shape[2], dtype=arithmetic_dtype(total))


@operator(fake=_empty_pair)
def _add_layer_norm(
    tokens: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    results = _empty_pair(tokens, branch)
    inputs = (each.contiguous() for each in (tokens, branch, scale, weight, bias))
    kernels(__name__, tokens).forward(*inputs, *results, eps)
    return results


@operator(fake=_empty_gradients)
def _add_layer_norm_backward(
    total: Tensor,
    branch: Tensor,
    scale: Tensor,
    weight: Tensor,
    of_total: Tensor,
    of_normed: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the tokens, of the branch, and of the scale, weight and bias as three rows."""
    results = _empty_gradients(total, branch)
    inputs = (each.contiguous() for each in (total, branch, scale, weight, of_total, of_normed))
    kernels(__name__, total).backward(*inputs, *results, eps)
    return results


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, normed = _add_layer_norm(tokens, branch, scale, weight, bias, eps)
        ctx.save_for_backward(total, branch, scale, weight)
        ctx.eps = eps
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_total: Tensor, of_normed: Tensor) -> tuple[Tensor | None, ...]:
        of_tokens, of_branch, sums = _add_layer_norm_backward(
            *ctx.saved_tensors, of_total, of_normed, ctx.eps
        )
        return of_tokens, of_branch, sums[0], sums[1], sums[2], None
