"""CSPNeXt and its path-aggregation neck, from RTMDet. Tensors are named as in mmdetection."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot._runtime.own_step import started
from surefoot.models.layers._blocks import ConvNorm, spatial_mean
from surefoot.models.layers._conv_norm import kernel_dtype
from surefoot.nn._batch_norm_act import is_observed
from surefoot.ops._pointwise import excited_pointwise


def conv_silu(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> ConvNorm:
    layer = ConvNorm(in_channels, out_channels, kernel_size, stride=stride, groups=groups, relu=False)
    layer.bn.activation = "silu"
    return layer


class CSPNeXtBlock(nn.Module):
    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.conv1 = conv_silu(channels, channels, 3)
        self.depthwise_conv = conv_silu(channels, channels, 5, groups=channels)
        self.pointwise_conv = conv_silu(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        result = self.pointwise_conv(self.depthwise_conv(self.conv1(x)))
        return result + x if self.shortcut else result


class ChannelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(spatial_mean(x))

    def gate(self, mean: Tensor) -> Tensor:
        return F.hardsigmoid(self.fc(mean))


class CSPLayer(nn.Module):
    """Half of the channels go through the blocks, and half go round them."""

    def __init__(
        self, in_channels: int, channels: int, depth: int, *, shortcut: bool = False, attention: bool = False
    ) -> None:
        super().__init__()
        self.main_conv = conv_silu(in_channels, channels // 2, 1)
        self.short_conv = conv_silu(in_channels, channels // 2, 1)
        self.blocks = nn.Sequential(*(CSPNeXtBlock(channels // 2, shortcut) for _ in range(depth)))
        self.attention = ChannelAttention(channels) if attention else nn.Identity()
        self.final_conv = conv_silu(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        short = started("side", self.short_conv, x)
        x = torch.cat([self.blocks(self.main_conv(x)), short()], 1)
        attention, final = self.attention, self.final_conv
        fuses = type(attention) is ChannelAttention and type(final.conv) is nn.Conv2d
        if fuses and kernel_dtype(final.conv, x) == x.dtype and not is_observed(attention, final):
            return final.bn(excited_pointwise(x, final.conv.weight.flatten(1), attention.gate))
        return final(attention(x))


class SpatialPyramidPooling(nn.Module):
    """Windows of 5, 9 and 13 cells, as one, two and three poolings of 5."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv_silu(channels, channels // 2, 1), conv_silu(2 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        pooled = [
            x.contiguous() if x.is_cuda else x
        ]  # Channels last, torch's kernel uses few multiprocessors.
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        return self.conv2(torch.cat(pooled, 1).contiguous(memory_format=torch.channels_last))


class CSPNeXt(nn.Module):
    """Four maps, at strides 4 to 32, of `width / 2` to `4 * width` channels."""

    def __init__(self, width: int, depths: Sequence[int], in_channels: int) -> None:
        super().__init__()
        self.channels = [width // 2, width, 2 * width, 4 * width]
        self.stem = nn.Sequential(
            conv_silu(in_channels, width // 8, 3, 2),
            conv_silu(width // 8, width // 8, 3),
            conv_silu(width // 8, width // 4, 3),
        )
        self.stages = nn.ModuleList()
        for channels, blocks in zip(self.channels, depths, strict=True):
            is_last = channels == self.channels[-1]
            layers: list[nn.Module] = [conv_silu(channels // 2, channels, 3, 2)]
            layers += [SpatialPyramidPooling(channels)] if is_last else []
            mixing = CSPLayer(channels, channels, blocks, shortcut=not is_last, attention=True)
            self.stages.append(nn.Sequential(*layers, mixing))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class PAFPN(nn.Module):
    """Mixes three maps from coarse to fine and back, and gives each `width` channels."""

    def __init__(self, in_channels: Sequence[int], width: int, depth: int) -> None:
        super().__init__()
        fine, middle, coarse = in_channels
        self.reduce_layers = nn.ModuleList([conv_silu(coarse, 2 * width, 1), conv_silu(2 * width, width, 1)])
        self.top_down_blocks = nn.ModuleList(
            CSPLayer(own + given, own, depth) for own, given in ((2 * width, middle), (width, fine))
        )
        self.downsamples = nn.ModuleList(conv_silu(own, own, 3, 2) for own in (width, 2 * width))
        self.bottom_up_blocks = nn.ModuleList(CSPLayer(own, own, depth) for own in (2 * width, 4 * width))
        self.out_convs = nn.ModuleList(conv_silu(width << level, width, 3) for level in range(3))

    def forward(self, stages: Sequence[Tensor], use: Callable[[int, Tensor], object]) -> list[Tensor]:
        """From fine to coarse. `use` gets each level's number and maps as soon as they are made."""
        x, reduced = stages[-1], []
        for reduce, block, finer in zip(self.reduce_layers, self.top_down_blocks, stages[1::-1], strict=True):
            reduced.append(reduce(x))
            x = block(torch.cat([_doubled(reduced[-1]), finer], 1))
        levels = []
        for level, conv in enumerate(self.out_convs):
            if level:
                halved = self.downsamples[level - 1](x)
                x = self.bottom_up_blocks[level - 1](torch.cat([halved, reduced[-level]], 1))
            levels.append(conv(x))
            use(level, levels[-1])
        return levels


def _doubled(x: Tensor) -> Tensor:
    if not x.is_cuda:
        return F.interpolate(x, scale_factor=2.0)
    with torch.autocast("cuda", enabled=False):  # It would copy in float32.
        return F.interpolate(x, scale_factor=2.0)
