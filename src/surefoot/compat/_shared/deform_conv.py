"""Both deformable convolutions on torchvision's kernels. mmcv and detectron2 pass the same arguments."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torchvision  # noqa: F401 (It declares torch.ops.torchvision.)
from torch import Tensor

from surefoot._runtime.arguments import check_devices
from surefoot._runtime.internals import torchvision_backward
from surefoot._runtime.layout import arithmetic_dtype


class _Geometry(NamedTuple):
    """In torchvision's order."""

    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    offset_groups: int


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    geometry = _Geometry(dH, dW, padH, padW, dilationH, dilationW, group, deformable_group)
    output.copy_(torch.ops.torchvision.deform_conv2d(*_operands(input, weight, offset), *geometry, False))


def deform_conv_backward_input(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradInput: Tensor, gradOffset: Tensor, weight: Tensor,
    columns: Tensor, kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    geometry = _Geometry(dH, dW, padH, padW, dilationH, dilationW, group, deformable_group)
    to_input, to_weight, to_offset, *_ = _gradients(gradOutput, geometry, input, weight, offset)
    gradInput.copy_(to_input)
    gradOffset.copy_(to_offset)
    # torchvision works out every gradient at once. The call for the weights comes next, with this buffer.
    vars(columns)["weight_gradient"] = to_weight


def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradWeight: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, scale: float, im2col_step: int,
) -> None:  # fmt: skip
    to_weight = vars(columns).pop("weight_gradient", None)
    if to_weight is None:
        geometry = _Geometry(dH, dW, padH, padW, dilationH, dilationW, group, deformable_group)
        to_weight = _gradients(gradOutput, geometry, input, gradWeight, offset)[1]  # Any weights will do.
    gradWeight.add_(to_weight, alpha=scale)


def modulated_deform_conv_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, output: Tensor,
    columns: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    geometry = _Geometry(stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, group, deformable_group)
    operands = _operands(input, weight, offset, mask, bias if with_bias else None)
    output.copy_(torch.ops.torchvision.deform_conv2d(*operands, *geometry, True))


def modulated_deform_conv_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, columns: Tensor,
    grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_offset: Tensor, grad_mask: Tensor,
    grad_output: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    geometry = _Geometry(stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, group, deformable_group)
    *gradients, to_bias = _gradients(grad_output, geometry, input, weight, offset, mask)
    for result, gradient in zip((grad_input, grad_weight, grad_offset, grad_mask), gradients, strict=True):
        result.copy_(gradient)
    if with_bias:
        grad_bias.copy_(to_bias)


def _operands(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None = None, bias: Tensor | None = None
) -> list[Tensor]:
    """Half precision cannot place a sample within a large map, so it is widened."""
    check_devices("deform_conv", input=input, weight=weight, offset=offset, mask=mask, bias=bias)
    real = arithmetic_dtype(input)
    mask = input.new_empty(len(input), 1, dtype=real) if mask is None else mask  # It is never read.
    bias = input.new_zeros(len(weight), dtype=real) if bias is None else bias
    return [
        (tensor if tensor.dtype == real else tensor.to(real)).detach()
        for tensor in (input, weight, offset, mask, bias)
    ]


def _gradients(
    incoming: Tensor, geometry: _Geometry, input: Tensor, weight: Tensor, offset: Tensor,
    mask: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Those of the input, weight, offset, mask and bias."""
    operands = _operands(input, weight, offset, mask)
    incoming = incoming.detach().to(operands[0].dtype)
    gradients = torchvision_backward("deform_conv2d")(incoming, *operands, *geometry, mask is not None)
    _flatten_before_the_map(gradients[2], operands[2], weight.shape[2:], geometry)
    return gradients


def _flatten_before_the_map(
    gradient: Tensor, offset: Tensor, kernel: torch.Size, geometry: _Geometry
) -> None:
    """At row or column -1 torchvision takes the slope on the map's side, and the originals the other, 0.

    Offsets start at zero, so every padded convolution has samples exactly there.
    """
    places = _places(kernel, offset.shape[2:], geometry, offset.device)
    gradient.masked_fill_(offset + places == -1, 0)


@lru_cache(maxsize=16)
def _places(kernel: torch.Size, size: torch.Size, geometry: _Geometry, device: torch.device) -> Tensor:
    """Where each sample lies with no offset, in the offsets' layout."""
    taps_y, taps_x, y, x = torch.meshgrid(
        *(torch.arange(n, device=device) for n in (*kernel, *size)), indexing="ij"
    )
    rows = taps_y * geometry.dilation_h + y * geometry.stride_h - geometry.pad_h
    columns = taps_x * geometry.dilation_w + x * geometry.stride_w - geometry.pad_w
    return torch.stack([rows, columns], 2).flatten(0, 2).int().repeat(geometry.offset_groups, 1, 1)
