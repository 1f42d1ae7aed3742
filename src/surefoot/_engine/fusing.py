"""What runs, in the twin that predicts, in place of a layer and of the norm or ReLU after it."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.models.layers._blocks import DepthwiseConv, SamePaddedDepthwiseConv
from surefoot.nn import BatchNormAct
from surefoot.nn._batch_norm_act import finish
from surefoot.ops._fused_conv import arranged, fused_conv

_MOST_WEIGHTS = 2**17  # With more, arithmetic bounds a layer, and cuDNN's is the fastest.

# From an input, a residual and an activation to `activation(layer(input) + residual)`.
Fused = Callable[[Tensor, Tensor | None, str | None], Tensor]


def nothing(x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    return finish(x, activation, residual)


def fused(layer: Any, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Fused:
    """A 2D convolution with these tensors, in arithmetic of `dtype`."""
    is_depthwise, dtype = isinstance(layer, DepthwiseConv), dtype or weight.dtype
    if weight.is_cuda and (is_depthwise or (_is_plain(layer, dtype) and weight.numel() <= _MOST_WEIGHTS)):
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return _OurKernel(layer, arranged(weight if is_depthwise else weight.to(dtype), is_depthwise), bias)
    plain = with_tensors(layer, weight, None if weight.is_cuda else bias, dtype)
    if bias is None or not weight.is_cuda:
        return lambda x, residual, activation: finish(plain.forward(x), activation, residual)
    # torch would add the bias in a slow pass of its own.
    adder = BatchNormAct(len(bias), eps=1e-12, device=bias.device).eval().requires_grad_(False)
    adder.bias.copy_(bias)
    narrow, has_cudnn = bias.to(dtype), _is_plain(layer, dtype) and torch.version.hip is None

    def convolve(x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        if not (has_cudnn and activation == "relu" and torch.backends.cudnn.enabled):
            return adder.forward(plain.forward(x), residual, activation=activation)
        x, rest = _channels_last(x, dtype), (narrow, plain.stride, plain.padding, plain.dilation, 1)
        if residual is None:
            return torch.cudnn_convolution_relu(x, plain.weight, *rest)
        return torch.cudnn_convolution_add_relu(x, plain.weight, _channels_last(residual, dtype), 1, *rest)

    return convolve


def _channels_last(maps: Tensor, dtype: torch.dtype) -> Tensor:
    return maps.to(dtype).contiguous(memory_format=torch.channels_last)


def with_tensors(layer: Any, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Any:
    other = object.__new__(type(layer))
    vars(other).update({key: copy(one) if isinstance(one, dict) else one for key, one in vars(layer).items()})
    for key, value in {"weight": weight, "bias": bias}.items():
        setattr(other, key, None if value is None else nn.Parameter(value.to(dtype or value.dtype), False))
    return other


def _is_plain(layer: Any, dtype: torch.dtype) -> bool:
    """Whether it is square, in one group, and runs on tensor cores."""
    if type(layer) is not nn.Conv2d or isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return False
    pairs = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    is_plain = layer.groups == 1 and all(first == second for first, second in pairs)
    has_tensor_cores = dtype.itemsize == 2 and torch.cuda.get_device_capability(layer.weight.device) >= (8, 0)
    return is_plain and has_tensor_cores


class _OurKernel:
    def __init__(self, layer: Any, weight: Tensor, bias: Tensor) -> None:
        self._layer, self._weight, self._bias = copy(layer), weight.detach(), bias.detach().float()
        self._geometry = layer.stride[0], layer.padding[0], layer.dilation[0]
        self._copies = layer.out_channels // layer.groups if layer.groups > 1 else 1

    def __call__(self, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        if isinstance(layer := self._layer, SamePaddedDepthwiseConv):
            from timm.layers import pad_same

            x = pad_same(x, layer.kernel_size, layer.stride, layer.dilation)
        if self._copies > 1:
            x = x.permute(0, 2, 3, 1)[..., None].expand(-1, -1, -1, -1, self._copies)
            x = x.flatten(3).permute(0, 3, 1, 2)
        return fused_conv(x, self._weight, self._bias, residual, self._geometry, activation)


class Ending:
    """The `forward` of a norm or a ReLU whose layer has taken over its statistics.

    Args:
        work: The layer's, if that is to be done here.
    """

    def __init__(self, module: nn.Module, work: Fused) -> None:
        self._work = work
        self._activation = "relu" if isinstance(module, nn.ReLU) else getattr(module, "activation", None)
        # timm keeps the activation in the norm, as a module.
        inner = () if getattr(module, "fuses", False) else module.children()
        self._inner = [one for one in inner if not isinstance(one, nn.Identity)]

    def __call__(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        activation: str | None = None,
        count: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        activation = activation or self._activation
        if self._inner:
            x = self._work(input, None, None)
            for module in self._inner:
                x = module(x)
            x = finish(x, activation, residual)
        else:
            x = self._work(input, residual, activation)
        if count is not None:
            is_padding = torch.arange(len(x), device=x.device) >= count
            x = x.masked_fill(is_padding.view(-1, *[1] * (x.ndim - 1)), 0)
        return finish(x, None, None, gate)
