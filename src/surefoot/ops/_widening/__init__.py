"""A convolution that widens, with the batch norm, residual and activation after it, in training.

The convolution is linear, so the mean and variance of its wide result follow from the mean and covariance of
its narrow input, and the norm's gradient folds into small matrices. The wide map from before the norm is
never made.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from surefoot._runtime.arguments import FLOATS, bad_argument, check_devices, check_tensor
from surefoot._runtime.declare import operator
from surefoot._runtime.layout import arithmetic_dtype, empty_channels_last
from surefoot.ops._batch_norm import check_activation
from surefoot.ops._batch_norm.layer import Layer, as_rows, empty_rows
from surefoot.ops._pointwise import passes_for
from surefoot.ops._pointwise.cpu import rows
from surefoot.ops._resize import check_maps
from surefoot.ops._widening import cpu

_OP = "widen_and_normalize"


def widen_and_normalize(
    features: Tensor,
    kernel: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor, Tensor] | None = None,
    *,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: Tensor | None = None,
    stride: int = 1,
    padding: tuple[int, int] = (0, 0),
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(norm(conv(features)) + residual)` by the batch's statistics, channels-last, in `dtype`.

    Args:
        kernel: `(out, in, K, K)`. Unless it is a plain 1x1, `features` are images, which get no gradient.
        padding: Before and after each axis.
        residual: Only with a ReLU or no activation.
    """
    check_maps(_OP, "features", features)
    check_tensor(_OP, "kernel", kernel, ("out", features.shape[1], *[kernel.shape[-1]] * 2), FLOATS)
    for name, vector in {"weight": weight, "bias": bias}.items():
        check_tensor(_OP, name, vector, kernel.shape[:1], FLOATS)
    check_activation(_OP, activation)
    check_devices(_OP, features=features, kernel=kernel, weight=weight, bias=bias, residual=residual)
    matrix, dtype = kernel.permute(0, 2, 3, 1).flatten(1), dtype or features.dtype
    if (kernel.shape[-1], stride, *padding) != (1, 1, 0, 0):
        if features.requires_grad:
            raise bad_argument(_OP, "features", "tracked by autograd", "images, for a kernel that is not 1x1")
        features = _patches(features, kernel.shape[-1], stride, *padding, dtype)
        matrix = F.pad(matrix, (0, features.shape[1] - matrix.shape[1]))
    if residual is not None:
        check_tensor(_OP, "residual", residual, (len(features), len(kernel), *features.shape[2:]), FLOATS)
        if activation not in (None, "relu"):
            raise bad_argument(_OP, "activation", activation, "relu or None, with a residual")
        residual = as_rows(residual)
    tensors = (as_rows(features.to(dtype)), *(each.contiguous() for each in (matrix, weight, bias)), residual)
    return _Widen.apply(*tensors, *(running or (None,) * 3), momentum, eps, activation)


def _empty_patches(
    images: Tensor, size: int, stride: int, before: int, after: int, dtype: torch.dtype
) -> Tensor:
    sides = ((side + before + after - size) // stride + 1 for side in images.shape[2:])
    return empty_channels_last(images, -(-images.shape[1] * size * size // 8) * 8, *sides, dtype=dtype)


@operator(fake=_empty_patches)
def _patches(images: Tensor, size: int, stride: int, before: int, after: int, dtype: torch.dtype) -> Tensor:
    """What the kernel covers at each pixel, by row, column and channel, then zeros up to a multiple of 8."""
    patches = _empty_patches(images, size, stride, before, after, dtype)
    passes_for(images, __name__, cpu).patches(as_rows(images), size, stride, (before, after), patches)
    return patches


def _empty_results(features: Tensor, matrix: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The output; the norm's statistics; the matrix as it was used; its product with the features' scatter
    matrix; and the features' sums."""
    real = arithmetic_dtype(features)
    return (
        empty_channels_last(features, matrix.shape[0], *features.shape[2:]),
        features.new_empty((3, matrix.shape[0]), dtype=real),
        features.new_empty(matrix.shape),
        features.new_empty(matrix.shape, dtype=real),
        features.new_empty(matrix.shape[1], dtype=real),
    )


@operator(fake=_empty_results, mutates=("mean", "variance", "batches"))
def _widen(
    features: Tensor, matrix: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None,
    mean: Tensor | None, variance: Tensor | None, batches: Tensor | None, momentum: float | None, eps: float,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    output, statistics, rounded, scatter, sums = _empty_results(features, matrix)
    layer = Layer(features, weight, bias, statistics, None, None, activation)
    passes = passes_for(features, __name__, cpu)
    with torch.autocast(features.device.type, enabled=False):
        passes.statistics(layer, matrix, (mean, variance, batches), momentum, eps, rounded, scatter, sums)
        passes.widen(layer, rounded, residual, output)
    return output, statistics, rounded, scatter, sums


def _empty_gradients(gradient: Tensor, features: Tensor, *others: Any) -> list[Tensor]:
    """For the matrix; for the bias and the weight; and for the features, if they want one."""
    *_, scatter, _, _, to_features = others
    return [
        torch.empty_like(scatter),
        scatter.new_empty((2, len(scatter))),
        *([empty_rows(features)] if to_features else []),
    ]


@operator(fake=_empty_gradients)
def _widen_backward(
    gradient: Tensor, features: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, matrix: Tensor,
    scatter: Tensor, sums: Tensor, activation: str | None, to_features: bool,
) -> list[Tensor]:  # fmt: skip
    results = _empty_gradients(gradient, features, scatter, sums, activation, to_features)
    layer = Layer(features, weight, bias, statistics, None, None, activation)
    passes = passes_for(features, __name__, cpu)
    with torch.autocast(features.device.type, enabled=False):
        inner = gradient if activation is None else empty_rows(gradient) if to_features else None
        factors, offsets = passes.gradients(layer, gradient, inner, matrix, scatter, sums, *results[:2])
        if to_features and inner is not None:
            # The gradient times the scaled matrix, less the statistics' part, which is linear in the input.
            scaled, explained, weighted = factors.split([len(matrix), matrix.shape[1], len(matrix)])
            torch.mm(weighted.T, matrix, out=explained)
            offset, result = offsets @ factors[: len(offsets)], rows(results[2])
            torch.addmm(offset, rows(features), explained, out=result).addmm_(rows(inner), scaled)
    return results


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        features, _, weight, bias, residual, *_, ctx.activation = arguments
        output, *small = _widen(*arguments)
        keeps_output = residual is not None and ctx.activation is not None
        ctx.save_for_backward(output if keeps_output else None, features, weight, bias, *small)
        if keeps_output and not torch.compiler.is_compiling():
            ctx.before_relu = None  # The next layer may leave the gradient here, with the ReLU's applied.
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (output, *saved), activation, wanted = ctx.saved_tensors, ctx.activation, ctx.needs_input_grad
        if output is not None:
            activation, ready = (
                None,
                None if torch.compiler.is_compiling() else vars(ctx).pop("before_relu", None),
            )
            if ready is None or ready.data_ptr() != gradient.data_ptr():
                gradient = torch.ops.aten.threshold_backward(gradient, output, 0)
        to_matrix, to_vectors, *to_features = _widen_backward(
            as_rows(gradient), *saved, activation, wanted[0]
        )
        gradients = (to_features[0] if wanted[0] else None, to_matrix, to_vectors[1], to_vectors[0])
        return *gradients, gradient if wanted[4] else None, *[None] * 6
