"""1x1 convolution of channels-last maps, for training.

Memory bounds most such layers, so it saves the passes around them: it reads float32 weights as they are,
takes any number of channels without padding, and adds a bias, a map or a shortcut's gradient as it writes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from surefoot._runtime.arguments import FLOATS, check_devices, check_tensor
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.layout import arithmetic_dtype, empty_channels_last
from surefoot._runtime.own_step import is_in_own_step
from surefoot.ops._batch_norm.layer import as_rows
from surefoot.ops._pointwise import cpu
from surefoot.ops._resize import check_maps

_OP = "pointwise_conv"


class Convolved(NamedTuple):
    output: Tensor
    shortcut: Tensor  # The features again. Their gradient is added to the layer's own at no cost.
    table: Tensor | None  # For `batch_norm_act`.


@dataclass
class _ForNorm:
    batches: Tensor
    maker: Any
    table: Tensor | None = None


def pointwise_conv(
    features: Tensor, matrix: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    """From `(N, in, H, W)` to `(N, out, H, W)`, in the dtype of `features`, plus `bias` and `addend`."""
    check_maps(_OP, "features", features)
    check_tensor(_OP, "matrix", matrix, ("out", features.shape[1]), FLOATS)
    if bias is not None:
        check_tensor(_OP, "bias", bias, matrix.shape[:1], FLOATS)
    if addend is not None:
        check_tensor(_OP, "addend", addend, (features.shape[0], matrix.shape[0], *features.shape[2:]), FLOATS)
    check_devices(_OP, features=features, matrix=matrix, bias=bias, addend=addend)
    bias, addend = None if bias is None else bias.contiguous(), None if addend is None else as_rows(addend)
    return _Pointwise.apply(as_rows(features), matrix.contiguous(), bias, addend, None)[0]


def pointwise_before_norm(features: Tensor, matrix: Tensor, batches: Tensor) -> Convolved:
    """On a GPU, for sound arguments. The table's sums are precise enough only for half-precision values."""
    # Backward can also go through the ReLU that made the features, if nobody looks at their own gradient.
    takes_relu = hasattr(features.grad_fn, "before_relu") and is_in_own_step()
    norm = _ForNorm(batches, features.grad_fn if takes_relu else None)
    output, shortcut = _Pointwise.apply(as_rows(features), matrix.contiguous(), None, None, norm)
    return Convolved(output, shortcut, norm.table)


def excited_pointwise(features: Tensor, matrix: Tensor, excite: Any) -> Tensor:
    """`pointwise_conv` of `features * excite(mean)`, where the mean and the gate are `(N, in, 1, 1)`.

    The gate scales each image's matrix, and the mean's gradient joins the features' as a bias. So
    squeeze-excite costs the wide map one pass instead of thirteen.
    """
    features, matrices = as_rows(features), []  # type: ignore[var-annotated]
    mean, token = _Squeeze.apply(features, len(matrix), matrices)
    return _Excited.apply(token, matrix * excite(mean).flatten(1)[:, None], features.detach(), matrices)


def weight_gradients(gradient: Tensor, features: Tensor, has_bias: bool) -> tuple[Tensor, ...]:
    """Of the matrix and, if it has one, of the bias."""
    sums, shape = _pointwise_sums(gradient, features, 1, has_bias)[0], (gradient.shape[1], features.shape[1])
    return sums[: shape[0] * shape[1]].view(shape), *([sums[-shape[0] :]] if has_bias else [])


def passes_for(features: Tensor, family: str = __name__, plain: Any = cpu) -> Any:
    """Tensor cores take no float64, and the plain form runs on any device."""
    return plain if features.dtype == torch.float64 else kernels(family, features)


def _empty_product(features: Tensor, matrix: Tensor, transposed: bool, *_: Any) -> Tensor:
    return empty_channels_last(features, matrix.shape[-1 if transposed else -2], *features.shape[2:])


@operator(fake=_empty_product)
def _pointwise(
    features: Tensor,
    matrix: Tensor,
    transposed: bool,
    bias: Tensor | None,
    addend: Tensor | None,
    opened: Tensor | None,
) -> Tensor:
    """Each image may have its own matrix and bias. The result is zero where `opened` is not positive."""
    result = _empty_product(features, matrix, transposed)
    passes_for(features).multiply(features, matrix, bias, addend, transposed, result, opened)
    return result


def _empty_sums(gradient: Tensor, features: Tensor, groups: int, has_bias: bool) -> Tensor:
    size = gradient.shape[1] * (features.shape[1] + has_bias)
    return features.new_empty((groups, size), dtype=arithmetic_dtype(features))


@operator(fake=_empty_sums)
def _pointwise_sums(gradient: Tensor, features: Tensor, groups: int, has_bias: bool) -> Tensor:
    if not features.numel():
        return _empty_sums(gradient, features, groups, has_bias).zero_()
    return passes_for(features).weight_gradients(gradient, features, groups, has_bias)


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        features, matrix, bias, addend, norm = arguments
        if cpu.is_heavy(features, len(matrix)) or max(matrix.shape) > 256:  # Both passes read it many times.
            matrix = matrix.to(features.dtype)
        ctx.save_for_backward(features, matrix)
        ctx.set_materialize_grads(False)
        ctx.maker = norm and norm.maker
        if norm is None:
            return _pointwise(features, matrix, False, bias, addend, None), features.detach()
        output = _empty_product(features, matrix, False)
        norm.table = passes_for(features).multiply(
            features, matrix, None, None, False, output, None, norm.batches
        )
        return output, features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, shortcut: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return shortcut, *[None] * 4
        (features, matrix), wanted, gradient = ctx.saved_tensors, ctx.needs_input_grad, as_rows(gradient)
        features, to_features, to_matrix, to_bias = as_rows(features), None, None, []
        if wanted[1] or wanted[2]:
            to_matrix, *to_bias = weight_gradients(gradient, features, wanted[2])
        if wanted[0] and shortcut is None:
            to_features = _pointwise(gradient, matrix, True, None, None, None)
        elif wanted[0] and shortcut is not None:
            opened = None if ctx.maker is None else features
            to_features = _pointwise(gradient, matrix, True, None, as_rows(shortcut), opened)
            if ctx.maker is not None:
                ctx.maker.before_relu = to_features
        return to_features, to_matrix, to_bias[0] if to_bias else None, gradient if wanted[3] else None, None


class _Squeeze(torch.autograd.Function):
    """Also gives a stand-in for the product, through which its gradient gets here after the gate's."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, channels: int, matrices: list[Tensor]) -> tuple[Tensor, Tensor]:
        ctx.matrices, (images, _, height, width) = matrices, features.shape
        return features.mean((2, 3), keepdim=True), features.new_empty(()).expand(
            images, channels, height, width
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_mean: Tensor, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bias = (to_mean.flatten(1).float() / gradient.shape[2:].numel()).contiguous()
        return _pointwise(as_rows(gradient), ctx.matrices[0], True, bias, None, None), None, None


class _Excited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, matrix: Tensor, features: Tensor, matrices: list[Tensor]) -> Tensor:
        ctx.save_for_backward(features)
        matrices.append(matrix.detach().to(features.dtype).contiguous())
        return _pointwise(features, matrices[0], False, None, None, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient, shape = as_rows(gradient), gradient.shape[:2]
        return (
            gradient,
            _pointwise_sums(gradient, *ctx.saved_tensors, shape[0], False).view(*shape, -1),
            None,
            None,
        )
