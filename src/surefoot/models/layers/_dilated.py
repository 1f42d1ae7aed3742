"""timm's ResNets and MobileNets, dilated to stride 8 as in mmsegmentation. Importing this imports timm."""

from typing import Any

import timm
import torch.nn.functional as F
from timm.models import resnet
from torch import Tensor, nn

from surefoot.models.layers._blocks import StemPool, he_initialised, spatial_mean
from surefoot.models.layers._conv_norm import conv_norm_act, kernel_dtype, not_keeping, with_shortcut
from surefoot.models.layers._fusing import FusedBasicBlock, FusedBottleneck, fuse_norms
from surefoot.nn import BatchNormAct
from surefoot.nn._batch_norm_act import norm_act
from surefoot.ops._pointwise import excited_pointwise

_DEPTHS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
}


class DilatedResNet(nn.Module):
    """Gives the outputs of the four stages. Tensors keep timm's names.

    Args:
        name: ``resnet`` and a depth of 18, 34, 50 or 101; a final ``c`` swaps the 7x7 stem for three 3x3s.
    """

    def __init__(self, name: str, in_channels: int = 3) -> None:
        super().__init__()
        self.name, self.strides = name, [4, 8, 8, 8]
        basic = name.startswith(("resnet18", "resnet34"))
        source = resnet.ResNet(
            FusedBasicBlock if basic else LeanBottleneck,
            _DEPTHS[name.removesuffix("c")],
            num_classes=0,
            in_chans=in_channels,
            output_stride=8,
            norm_layer=BatchNormAct,
            **({"stem_type": "deep", "stem_width": 32} if name.endswith("c") else {}),
        )
        self.channels: list[int] = [stage["num_chs"] for stage in source.feature_info[1:]]
        self.conv1, self.bn1, self.maxpool = source.conv1, source.bn1, StemPool()
        self.layer1, self.layer2 = source.layer1, source.layer2
        self.layer3, self.layer4 = source.layer3, source.layer4
        if basic:
            # mmsegmentation dilates only the first convolution of a basic block; timm dilates both.
            for block in (*self.layer3, *self.layer4):
                block.conv2.dilation = block.conv2.padding = (1, 1)

    def stem(self, images: Tensor) -> Tensor:
        layers = [*self.conv1, self.bn1] if isinstance(self.conv1, nn.Sequential) else [self.conv1, self.bn1]
        for conv, norm in zip(layers[::3], layers[1::3], strict=True):  # Between them are the ReLUs.
            images = conv_norm_act(conv, norm, images, "relu")
        return self.maxpool(images)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [self.layer1(self.stem(images))]
        for stage in (self.layer2, self.layer3, self.layer4):
            features.append(stage(features[-1]))
        return features


class LeanBottleneck(FusedBottleneck):
    """A bottleneck that keeps a third less for backward."""

    lean = True


class DilatedMobileNet(nn.Module):
    """Gives the outputs of chosen stages. Tensors keep timm's names.

    V2 gives two maps at stride 8; V3 gives strides 2, 4 and 8.
    """

    def __init__(self, name: str, in_channels: int = 3) -> None:
        super().__init__()
        source: Any = timm.create_model(name, num_classes=0, in_chans=in_channels)
        fuse_norms(source)
        self.conv_stem, self.bn1, self.blocks = source.conv_stem, source.bn1, source.blocks
        is_v2 = name.startswith("mobilenetv2")
        self.name, self.strides = name, [8, 8] if is_v2 else [2, 4, 8]
        self.taps = [4, 6] if is_v2 else [0, 1, 6]
        self.channels = [96, 320] if is_v2 else [16, 24, 960]

        # mmsegmentation dilates every block of a V3 stage, but only the first of a V2 stage.
        for stage, dilation in {3: 2, 4: 2, 5: 4, **({6: 4} if is_v2 else {})}.items():
            for index, block in enumerate(self.blocks[stage]):
                block.conv_dw = _unstrided(block.conv_dw, 1 if is_v2 and index else dilation)
        for stage in self.blocks:
            for index, block in enumerate(stage):
                if hasattr(block, "conv_pwl"):
                    stage[index] = LeanInvertedResidual(block)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                he_initialised(module)

    def forward(self, images: Tensor) -> list[Tensor]:
        x = conv_norm_act(self.conv_stem, self.bn1, images)
        features = []
        for index, stage in enumerate(self.blocks):
            x = stage(x)
            if index in self.taps:
                features.append(x)
        return features


class LeanInvertedResidual(nn.Module):
    """The layers of timm's inverted residual, run so that backward keeps up to two wide maps fewer."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.conv_pw, self.bn1 = block.conv_pw, block.bn1
        self.conv_dw, self.bn2 = block.conv_dw, block.bn2
        self.se = None if isinstance(block.se, nn.Identity) else block.se
        self.conv_pwl, self.bn3 = block.conv_pwl, block.bn3
        self.has_skip = block.has_skip

    def forward(self, x: Tensor) -> Tensor:
        wide, x = with_shortcut(self.conv_pw, self.bn1, x, lean=True)
        wide = conv_norm_act(self.conv_dw, self.bn2, wide)
        shortcut = x if self.has_skip else None
        if self.se is None:
            return conv_norm_act(self.conv_pwl, self.bn3, wide, residual=shortcut)
        if kernel_dtype(self.conv_pwl, wide):
            narrow = excited_pointwise(wide, self.conv_pwl.weight.flatten(1), self._gate)
            return norm_act(self.bn3, narrow, residual=shortcut)
        gate = self._gate(spatial_mean(wide))
        with not_keeping(gated := wide * gate, lambda: wide * gate):
            return conv_norm_act(self.conv_pwl, self.bn3, gated, residual=shortcut)

    def _gate(self, mean: Tensor) -> Tensor:
        return F.hardsigmoid(self.se.conv_expand(self.se.conv_reduce(mean).relu_()))  # type: ignore[union-attr]


def _unstrided(depthwise: nn.Conv2d, dilation: int) -> nn.Conv2d:
    channels, size = depthwise.in_channels, depthwise.kernel_size[0]
    padding = dilation * (size // 2)
    return nn.Conv2d(channels, channels, size, 1, padding, dilation, groups=channels, bias=False)
