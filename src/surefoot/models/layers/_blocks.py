"""Small building blocks: initialisation, convolutions and pooling."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from surefoot._runtime.hoisting import constant
from surefoot.models.layers._conv_norm import conv_norm_act, is_for_kernels, kernel_dtype, mix_channels
from surefoot.nn import BatchNormAct
from surefoot.nn._batch_norm_act import is_observed, norm_act
from surefoot.ops import depthwise_conv
from surefoot.ops._fused_conv import fused_conv
from surefoot.ops._max_pool import max_pool


def he_initialised(conv: nn.Conv2d) -> nn.Conv2d:
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def glorot_initialised(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def initialise_predictor(layer: nn.Conv2d | nn.Linear, deviation: float = 0.01, bias: float = 0.0) -> None:
    """So that the first predictions are near `bias`."""
    nn.init.normal_(layer.weight, std=deviation)
    nn.init.constant_(layer.get_parameter("bias"), bias)


def pool_separably(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Weighted sums of ``(N, C, H, W)`` by ``(H, h)`` and ``(W, w)`` matrices, giving ``(N, C, h, w)``.

    Pooling kernels walk each window serially, which idles a GPU when windows are few and large.
    """
    batch, channels, height, width = x.shape
    x = x.permute(0, 2, 3, 1).reshape(batch, height, width * channels)
    x = torch.bmm(rows.T.expand(batch, -1, -1), x).view(batch * rows.shape[1], width, channels)
    x = torch.bmm(columns.T.expand(x.shape[0], -1, -1), x)
    return x.view(batch, rows.shape[1], columns.shape[1], channels).permute(0, 3, 1, 2)


def averaging_matrix(length: int, starts: Tensor, stops: Tensor, like: Tensor) -> Tensor:
    """``(length, windows)``: each position's weight in each window, along one axis.

    Positions are the fastest axis. cuBLAS's fast kernels need aligned rows, and windows are few.
    """
    positions, starts, stops = torch.arange(length, device=like.device), starts[:, None], stops[:, None]
    return (((starts <= positions) & (positions < stops)).to(like.dtype) / (stops - starts)).T


class _SpatialMean(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.mean((2, 3), keepdim=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.shape = inputs[0].shape

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient / (ctx.shape[2] * ctx.shape[3])).expand(ctx.shape)


def spatial_mean(x: Tensor) -> Tensor:
    """Global average pooling whose gradient is a view. That of ``mean`` is a full map, and channels-first."""
    return _SpatialMean.apply(x)


class ConvNorm(nn.Sequential):
    """A He-initialised convolution, `BatchNormAct` and, by default, ReLU.

    From `(N, in_channels, H, W)` to `(N, out_channels, H / stride, W / stride)`, rounded up, for an odd
    `kernel_size`. A second argument, of the output's shape, is added before the ReLU.

    Example:
        >>> ConvNorm(3, 8, 3, stride=2)(torch.randn(2, 3, 15, 20)).shape
        torch.Size([2, 8, 8, 10])
    """

    conv: nn.Conv2d
    bn: BatchNormAct
    fuses = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        relu: bool = True,
    ) -> None:
        super().__init__()
        padding = dilation * (kernel_size // 2)
        conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False
        )
        self.conv = he_initialised(conv)
        self.bn = BatchNormAct(out_channels)
        if relu:
            self.relu = nn.ReLU(inplace=True)

    def forward(self, input: Tensor, residual: Tensor | None = None, **ending: Any) -> Tensor:
        conv, norm, *rest = self
        if [*map(type, rest)] in ([], [nn.ReLU]) and not is_observed(*rest):
            ending |= {"activation": "relu"} if rest else {}
            return conv_norm_act(conv, norm, input, residual=residual, **ending)
        # The user has changed or hooked what follows the norm.
        return norm_act(nn.Sequential(*rest), conv_norm_act(conv, norm, input, residual=residual), **ending)


class Chain(nn.Sequential):
    """Hands a residual, an activation and a gate to its last layer, as `norm_act` does."""

    fuses = True

    def forward(self, input: Tensor, residual: Tensor | None = None, **ending: Any) -> Tensor:
        *others, last = self
        for layer in others:
            input = layer(input)
        return norm_act(last, input, residual=residual, **ending)


class SeparableConv(Chain):
    """A depthwise 3x3 and a pointwise `ConvNorm`, with no activation between them. Shapes are as for that.

    Example:
        >>> SeparableConv(8, 16)(torch.randn(2, 8, 5, 7)).shape
        torch.Size([2, 16, 5, 7])
    """

    def __init__(self, in_channels: int, out_channels: int, *, stride: int = 1, relu: bool = True) -> None:
        super().__init__()
        self.depthwise = ConvNorm(in_channels, in_channels, 3, stride=stride, groups=in_channels, relu=False)
        self.pointwise = ConvNorm(in_channels, out_channels, 1, relu=relu)


class DepthwiseConv(nn.Conv2d):
    """Runs on Surefoot's kernel on a GPU. Square and without bias; a channel may feed several outputs."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cuda:
            return super().forward(x)
        geometry = (self.stride[0], int(self.padding[0]), self.dilation[0])
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and has_torch_function((x,)):
            # The trial that plans prediction. The training kernel would take seconds to compile for it.
            bias = self.weight.new_zeros(self.out_channels)
            return fused_conv(self.repeated(x), self.weight, bias, None, geometry)
        return depthwise_conv(self.repeated(x), self.weight, *geometry)

    def repeated(self, x: Tensor) -> Tensor:
        """With a copy of each channel for each output that it feeds."""
        if (copies := self.out_channels // self.in_channels) == 1:
            return x
        if kernel_dtype(self, x):  # A product with ones and zeros is several times as fast.
            return mix_channels(self, x, constant(_copying_matrix, self.in_channels, copies, x.device))
        return x.permute(0, 2, 3, 1)[..., None].expand(-1, -1, -1, -1, copies).flatten(3).permute(0, 3, 1, 2)


def _copying_matrix(channels: int, copies: int, device: torch.device) -> Tensor:
    return torch.eye(channels, device=device).repeat_interleave(copies, dim=0)


class SamePaddedDepthwiseConv(DepthwiseConv):
    """With TensorFlow's padding, which depends on the input's size."""

    pads_same = True  # The exporter has a faster form of it.

    def forward(self, x: Tensor) -> Tensor:
        from timm.layers import pad_same

        return super().forward(pad_same(x, self.kernel_size, self.stride, self.dilation))


class StemPool(nn.MaxPool2d):
    """Runs on Surefoot's kernel while training on a GPU."""

    def __init__(self) -> None:
        super().__init__(3, stride=2, padding=1)

    @property
    def is_usual(self) -> bool:
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation)
        return geometry == (3, 2, 1, 1) and not self.return_indices

    def forward(self, input: Tensor) -> Any:
        if self.is_usual and is_for_kernels(self, input):
            return max_pool(input, self.ceil_mode)
        return super().forward(input)


def use_own_depthwise_kernel(model: nn.Module) -> None:
    """Change the class of each depthwise layer, which keeps its tensors and their names."""
    replacements: dict[type, type] = {nn.Conv2d: DepthwiseConv}
    if timm_layers := sys.modules.get("timm.layers"):
        replacements[timm_layers.Conv2dSame] = SamePaddedDepthwiseConv
    for layer in model.modules():
        depthwise = (
            isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels != 1 and layer.bias is None
        )
        if depthwise and type(layer) in replacements and _is_square(layer):
            layer.__class__ = replacements[type(layer)]


def _is_square(layer: nn.Module) -> bool:
    pairs = (getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation"))
    return layer.padding_mode == "zeros" and all(len(set(pair)) == 1 for pair in pairs)


class Exact(nn.Module):
    """Geometry that follows a model to its device, but not into half precision.

    Call it for its float32 values. It holds their bits as integers, which `half()` leaves alone.
    """

    bits: Tensor

    def __init__(self, values: object) -> None:
        super().__init__()
        bits = torch.as_tensor(values, dtype=torch.float32).contiguous().view(torch.int32)
        self.register_buffer("bits", bits, persistent=False)

    def forward(self) -> Tensor:
        return self.bits.view(torch.float32)
