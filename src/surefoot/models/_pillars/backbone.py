"""SECOND's network: three stages that each halve the canvas, enlarged to the first's size and joined."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from surefoot.models._pillars.encoder import NORM_EPSILON
from surefoot.nn import SyncBatchNorm

STAGES = 3
STRIDE = 2  # Of its output.
LARGEST_STRIDE = 2**STAGES


class Backbone(nn.Module):
    """Stages have 1, 2 and 4 times `width` channels, and `depths` convolutions after their strided one."""

    def __init__(self, width: int, depths: Sequence[int], momentum: float) -> None:
        super().__init__()

        def block(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
            nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
            return [conv, SyncBatchNorm(conv.out_channels, NORM_EPSILON, momentum), nn.ReLU(inplace=True)]

        self.stages, self.enlargers = nn.ModuleList(), nn.ModuleList()
        incoming = width
        for stage, depth in enumerate(depths):
            channels, factor = width << stage, 1 << stage
            layers = block(nn.Conv2d(incoming, channels, 3, 2, 1, bias=False))
            for _ in range(depth):
                layers += block(nn.Conv2d(channels, channels, 3, 1, 1, bias=False))
            self.stages.append(nn.Sequential(*layers))
            enlarge = nn.ConvTranspose2d(channels, 2 * width, factor, factor, bias=False)
            self.enlargers.append(nn.Sequential(*block(enlarge)))
            incoming = channels
        self.channels = 2 * width * STAGES

    def forward(self, maps: Tensor) -> Tensor:
        enlarged = []
        for stage, enlarger in zip(self.stages, self.enlargers, strict=True):
            maps = stage(maps)
            enlarged.append(enlarger(maps))
        return torch.cat(enlarged, 1)
