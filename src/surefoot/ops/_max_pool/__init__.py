"""The max pooling of ResNet's stem. Backward needs a byte an output, where torch's needs eight."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.layout import empty_channels_last
from surefoot.ops._batch_norm.layer import as_rows
from surefoot.ops._resize import check_maps


def max_pool(features: Tensor, ceil_mode: bool = False) -> Tensor:
    """`F.max_pool2d` with a window of 3, a stride of 2 and a padding of 1. The result is channels-last."""
    check_maps("max_pool", "features", features)
    return _MaxPool.apply(as_rows(features), ceil_mode)


def _empty_results(features: Tensor, ceil_mode: bool) -> tuple[Tensor, Tensor]:
    shape = (features.shape[1], *((side - 1 + ceil_mode) // 2 + 1 for side in features.shape[2:]))
    return empty_channels_last(features, *shape), empty_channels_last(features, *shape, dtype=torch.uint8)


@operator(fake=_empty_results)
def _max_pool(features: Tensor, ceil_mode: bool) -> tuple[Tensor, Tensor]:
    """The maxima, and the place of each in its window, from 0 to 8."""
    results = _empty_results(features, ceil_mode)
    kernels(__name__, features).pool(features, *results)
    return results


@operator(
    fake=lambda gradient, places, height, width: empty_channels_last(
        gradient, gradient.shape[1], height, width
    )
)
def _max_pool_backward(gradient: Tensor, places: Tensor, height: int, width: int) -> Tensor:
    result = empty_channels_last(gradient, gradient.shape[1], height, width)
    kernels(__name__, gradient).pool_backward(gradient, places, result)
    return result


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, ceil_mode: bool) -> Tensor:
        maxima, places = _max_pool(features, ceil_mode)
        ctx.save_for_backward(places)
        ctx.size = tuple(features.shape[2:])
        return maxima

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _max_pool_backward(as_rows(gradient), *ctx.saved_tensors, *ctx.size), None
