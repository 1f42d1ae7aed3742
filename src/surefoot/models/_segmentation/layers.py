"""Small building blocks that the models share."""

from typing import Any

import torch
from torch import Tensor, nn

from surefoot.nn import SyncBatchNorm


def he_initialised(conv: nn.Conv2d) -> nn.Conv2d:
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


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
    """``(length, windows)``: each position's weight in each window, along one axis."""
    positions = torch.arange(length, device=like.device)[:, None]
    return ((starts <= positions) & (positions < stops)).to(like.dtype) / (stops - starts)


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
    """A convolution padded to keep the size, batch norm and, by default, ReLU."""

    conv: nn.Conv2d
    bn: SyncBatchNorm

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
        self.bn = SyncBatchNorm(out_channels)
        if relu:
            self.relu = nn.ReLU(inplace=True)


class SeparableConv(nn.Sequential):
    """A depthwise 3x3 and a pointwise `ConvNorm`, with no activation between them."""

    def __init__(self, in_channels: int, out_channels: int, *, stride: int = 1, relu: bool = True) -> None:
        super().__init__()
        self.depthwise = ConvNorm(in_channels, in_channels, 3, stride=stride, groups=in_channels, relu=False)
        self.pointwise = ConvNorm(in_channels, out_channels, 1, relu=relu)
