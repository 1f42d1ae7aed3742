"""ICNet (Zhao et al., 2018)."""

from os import PathLike

import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.models._published import CITYSCAPES, RESNET50
from surefoot.models._segmenter import CLASS_LAYERS, Segmenter, channels_option
from surefoot.models._spec import Count, register_model
from surefoot.models.layers import ConvNorm, FCNHead, PyramidPooling, create_backbone
from surefoot.models.layers._heads import auxiliary_head
from surefoot.ops import resize_bilinear

BACKBONES = ("resnet18c", "resnet50c", "resnet101c", "resnet18", "resnet50", "resnet101")


class ICNet(Segmenter):
    """Logits at 1/8; auxiliary logits at about 1/16, and at 1/8."""

    def __init__(
        self,
        num_classes: int,
        *,
        backbone: str | None = None,
        pretrained: str | PathLike | None = None,
        auxiliary: bool = True,
        in_channels: Count = 3,
    ) -> None:
        resnet = create_backbone(
            backbone, pretrained, dilated=True, choices=BACKBONES, in_channels=in_channels
        )
        super().__init__(
            num_classes, backbone=resnet.name, auxiliary=auxiliary, **channels_option(in_channels)
        )
        self.backbone = resnet
        resnet.maxpool.ceil_mode = True
        self.fine = nn.Sequential(
            ConvNorm(in_channels, 32, 3, stride=2),
            ConvNorm(32, 32, 3, stride=2),
            ConvNorm(32, 64, 3, stride=2),
        )
        self.project_medium = ConvNorm(resnet.channels[1], 256, 1)
        self.pyramid = PyramidPooling(resnet.channels[3], 512, 512, input_first=False)
        self.project_coarse = ConvNorm(512, 256, 1)
        self.medium_fusion = CascadeFusion(256, 256)
        self.fine_fusion = CascadeFusion(128, 64)
        self.head = FCNHead(128, 128, num_classes, dropout=0)
        if auxiliary:
            for _ in range(2):
                self._add_auxiliary_head(auxiliary_head(128, 128, num_classes), weight=0.4)

    def _features(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        resnet = self.backbone
        medium = resnet.layer2(resnet.layer1(resnet.stem(_halve(images))))
        coarse = self.pyramid(resnet.layer4(resnet.layer3(_halve(medium))), activation="relu")
        fused, from_coarse = self.medium_fusion(self.project_coarse(coarse), self.project_medium(medium))
        fused, from_medium = self.fine_fusion(fused, self.fine(images))
        return fused, [from_coarse, from_medium]


class CascadeFusion(nn.Module):
    """Gives the sum of a low- and a high-resolution map, and the former's term for an auxiliary head."""

    def __init__(self, low_channels: int, high_channels: int) -> None:
        super().__init__()
        self.low = ConvNorm(low_channels, 128, 3, dilation=2)
        self.high = ConvNorm(high_channels, 128, 1)

    def forward(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        low = self.low(resize_bilinear(low, high.shape[2:]))
        return low + self.high(high), low  # Both terms are past a ReLU, so the sum needs none.


def _halve(x: Tensor) -> Tensor:
    """Bilinear scaling by exactly 0.5, which is the mean of each 2x2 block. A side of 1 stays 1."""
    return F.avg_pool2d(x, (min(2, x.shape[2]), min(2, x.shape[3])))


register_model(
    "icnet",
    ICNet,
    task="segmentation",
    recipe={"epochs": 150, "lr": 2e-3, "model.auxiliary": True},
    paper_recipes={"cityscapes": {**CITYSCAPES, **RESNET50, "batch_size": 8, "crop": (832, 832)}},
    class_layers=CLASS_LAYERS,
    cuda_graph=True,
)
