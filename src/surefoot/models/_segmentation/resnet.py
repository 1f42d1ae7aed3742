"""timm's ResNets at stride 8."""

from timm.models import resnet
from torch import Tensor, nn

from surefoot.models._segmentation.recompute import widen_and_normalize
from surefoot.nn import SyncBatchNorm

_DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}


class DilatedResNet(nn.Module):
    """Gives the outputs of the four stages. Tensors keep timm's names.

    Args:
        name: ``resnet18``, ``resnet50`` or ``resnet101``; a final ``c`` swaps the 7x7 stem for three 3x3s.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        basic = name.startswith("resnet18")
        source = resnet.ResNet(
            resnet.BasicBlock if basic else LeanBottleneck,
            _DEPTHS[name.removesuffix("c")],
            num_classes=0,
            output_stride=8,
            norm_layer=SyncBatchNorm,
            **({"stem_type": "deep", "stem_width": 32} if name.endswith("c") else {}),
        )
        self.channels: list[int] = [stage["num_chs"] for stage in source.feature_info[1:]]
        self.conv1, self.bn1, self.maxpool = source.conv1, source.bn1, source.maxpool
        self.layer1, self.layer2 = source.layer1, source.layer2
        self.layer3, self.layer4 = source.layer3, source.layer4
        if basic:
            # mmsegmentation dilates only the first convolution of a basic block; timm dilates both.
            for block in (*self.layer3, *self.layer4):
                block.conv2.dilation = block.conv2.padding = (1, 1)

    def stem(self, images: Tensor) -> Tensor:
        return self.maxpool(self.bn1(self.conv1(images)).relu_())

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [self.layer1(self.stem(images))]
        for stage in (self.layer2, self.layer3, self.layer4):
            features.append(stage(features[-1]))
        return features


class LeanBottleneck(resnet.Bottleneck):
    """A bottleneck that keeps a third less for backward, at the cost of repeating its widening 1x1."""

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.bn1(self.conv1(x)).relu_()
        narrow = self.bn2(self.conv2(narrow)).relu_()
        shortcut = x if self.downsample is None else self.downsample(x)
        return widen_and_normalize(narrow, self.conv3, self.bn3).add_(shortcut).relu_()
