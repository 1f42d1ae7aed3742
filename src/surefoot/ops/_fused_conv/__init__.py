"""A convolution with its bias, residual and activation in one pass. It has no gradient."""

from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.arguments import bad_argument, check_devices
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.layout import arithmetic_dtype

ACTIVATIONS = (None, "relu", "relu6", "hardswish", "silu")
_MOST_PIXELS = 2**31 - 2**10


def fused_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    geometry: tuple[int, int, int] = (1, 0, 1),
    activation: str | None = None,
) -> Tensor:
    """`activation(conv2d(features, weight, bias) + residual)`, channels-last.

    Args:
        weight: `(out, C, K, K)`, or `(C, 1, K, K)` if depthwise. As `arranged`, it is not copied.
        geometry: The stride, padding and dilation, along both axes.

    Returns:
        In the narrower of the dtypes of `features` and `weight`. It is rounded to that only once.
    """
    check_devices("fused_conv", features=features, weight=weight, bias=bias)
    if weight.shape[1] != features.shape[1] and weight.shape[:2] != (features.shape[1], 1):
        raise bad_argument(
            "fused_conv", "features", f"of shape {tuple(features.shape)}", "as deep as the weight"
        )
    shape = _output_shape(features, weight, *geometry)
    if min(shape[2:]) < 1 or shape[0] * shape[2] * shape[3] > _MOST_PIXELS:
        allowed = "as large as the kernel, and of fewer than two billion pixels"
        raise bad_argument("fused_conv", "features", f"of shape {tuple(features.shape)}", allowed)
    if residual is not None:
        check_devices("fused_conv", features=features, residual=residual)
        residual = residual.expand(shape)
    return _fused_conv(features, weight, bias, residual, *geometry, ACTIVATIONS.index(activation))


def arranged(weight: Tensor, is_depthwise: bool) -> Tensor:
    """The same values, in the order in which the kernels read them."""
    if is_depthwise:
        return weight.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
    return weight.contiguous(memory_format=torch.channels_last)


def _output_shape(
    features: Tensor, weight: Tensor, stride: int, padding: int, dilation: int
) -> tuple[int, ...]:
    (images, _, height, width), spare = features.shape, 2 * padding - dilation * (weight.shape[2] - 1) - 1
    return images, weight.shape[0], (height + spare) // stride + 1, (width + spare) // stride + 1


def _empty_output(features: Tensor, weight: Tensor, _bias: Any, _residual: Any, *options: int) -> Tensor:
    dtype = weight.dtype if weight.itemsize < features.itemsize else features.dtype
    shape = _output_shape(features, weight, *options[:3])
    return torch.empty(shape, dtype=dtype, device=features.device, memory_format=torch.channels_last)


@operator(fake=_empty_output)
def _fused_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
    padding: int,
    dilation: int,
    activation: int,
) -> Tensor:
    geometry = (stride, padding, dilation)
    output = _empty_output(features, weight, bias, residual, *geometry)
    if output.numel():
        kernels(__name__, features).convolve(
            features.contiguous(memory_format=torch.channels_last),
            arranged(weight, weight.shape[1] != features.shape[1]),
            bias.to(arithmetic_dtype(weight)).contiguous(),
            None if residual is None else residual.contiguous(memory_format=torch.channels_last),
            *(geometry, activation, output),
        )
    return output
