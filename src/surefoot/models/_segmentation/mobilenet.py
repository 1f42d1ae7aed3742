"""timm's MobileNets at stride 8."""

from typing import Any

import timm
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.models._segmentation.layers import he_initialised, spatial_mean
from surefoot.nn import SyncBatchNorm


class DilatedMobileNet(nn.Module):
    """Gives the outputs of chosen stages. Tensors keep timm's names.

    V2 gives its last two widths at stride 8; V3 gives strides 2, 4 and 8.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        source: Any = SyncBatchNorm.convert_sync_batchnorm(timm.create_model(name, num_classes=0))
        self.conv_stem, self.bn1, self.blocks = source.conv_stem, source.bn1, source.blocks
        is_v2 = name.startswith("mobilenetv2")
        self.taps, self.channels = ((4, 6), [96, 320]) if is_v2 else ((0, 1, 6), [16, 24, 960])

        # mmsegmentation dilates every block of a V3 stage, but only the first of a V2 stage.
        for stage, dilation in {3: 2, 4: 2, 5: 4, **({6: 4} if is_v2 else {})}.items():
            for index, block in enumerate(self.blocks[stage]):
                block.conv_dw = _unstrided(block.conv_dw, 1 if is_v2 and index else dilation)
        for block in (block for stage in self.blocks for block in stage):
            if hasattr(getattr(block, "se", None), "conv_reduce"):
                block.se = SqueezeExcite(block.se.conv_reduce, block.se.conv_expand)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                he_initialised(module)
            elif isinstance(module, nn.ReLU6 | nn.Hardswish):
                module.inplace = False  # Their gradients need the input, so in place they copy it first.

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.bn1(self.conv_stem(images))
        features = []
        for index, stage in enumerate(self.blocks):
            x = stage(x)
            if index in self.taps:
                features.append(x)
        return features


class SqueezeExcite(nn.Module):
    """Channel gating whose gradient stays channels-last."""

    def __init__(self, reduce: nn.Conv2d, expand: nn.Conv2d) -> None:
        super().__init__()
        self.conv_reduce, self.conv_expand = reduce, expand

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.conv_expand(self.conv_reduce(spatial_mean(x)).relu_()))


def _unstrided(depthwise: nn.Conv2d, dilation: int) -> nn.Conv2d:
    channels, size = depthwise.in_channels, depthwise.kernel_size[0]
    padding = dilation * (size // 2)
    return nn.Conv2d(channels, channels, size, 1, padding, dilation, groups=channels, bias=False)
