"""Max pooling along a kernel map."""

from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.declare import kernels, operator
from surefoot.ops._sparse_conv.maps import KernelMap

_FAMILY = __name__.rpartition(".")[0]


def sparse_max_pool(features: Tensor, kernel_map: KernelMap) -> Tensor:
    """The greatest among each coarse site's voxels, or NaN. The first of them takes the gradient."""
    # torch.compile cannot fill a cache from inside an autograd function.
    kernel_map.prepare(True, torch.is_grad_enabled() and features.requires_grad)
    return _MaxPool.apply(features, kernel_map)


def _empty_pooled(features: Tensor, rows: Tensor, _offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return features.new_empty((count, features.shape[1])), rows.new_empty((count, features.shape[1]))


@operator(fake=_empty_pooled)
def _sparse_max_pool(features: Tensor, rows: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values and their rows. Padding gets 0 and -1."""
    output, winners = _empty_pooled(features, rows, offsets, count)
    kernels(_FAMILY, features).max_pool(features.contiguous(), rows, offsets, output, winners)
    return output, winners


def _empty_gradient(
    gradient: Tensor, _winners: Tensor, _rows: Tensor, _offsets: Tensor, count: int
) -> Tensor:
    return gradient.new_empty((count, gradient.shape[1]))


@operator(fake=_empty_gradient)
def _sparse_unpool(gradient: Tensor, winners: Tensor, rows: Tensor, offsets: Tensor, count: int) -> Tensor:
    result = _empty_gradient(gradient, winners, rows, offsets, count)
    kernels(_FAMILY, gradient).unpool(gradient.contiguous(), winners, rows, offsets, result)
    return result


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, kernel_map: KernelMap) -> Tensor:
        plan, _ = kernel_map.plan(False)
        output, winners = _sparse_max_pool(
            features, plan.rows, plan.offsets, kernel_map.coarse.coords.shape[0]
        )
        ctx.save_for_backward(winners)
        ctx.kernel_map = kernel_map
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (plan, _), count = ctx.kernel_map.plan(True), ctx.kernel_map.fine.coords.shape[0]
        return _sparse_unpool(gradient, *ctx.saved_tensors, plan.rows, plan.offsets, count), None
