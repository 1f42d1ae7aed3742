"""The last layers of a segmenter, from features to logits."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from surefoot.models._segmentation.layers import ConvNorm


class ChannelDropout(nn.Module):
    """In-place `nn.Dropout2d` that does not depend on how the batch is split among ranks.

    Each rank draws the mask of the joined batch and keeps its own rows, so all ranks need the same seed and
    the same batch size.
    """

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.probability == 0:
            return x
        distributed = dist.is_available() and dist.is_initialized()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        draws = torch.rand(ranks, *x.shape[:2], 1, 1, device=x.device)[rank]
        return x.mul_((draws >= self.probability).to(x.dtype).div_(1 - self.probability))

    def extra_repr(self) -> str:
        return str(self.probability)


class Head(nn.Module):
    """A body that ends in batch norm, then ReLU, channel dropout and a 1x1 classifier."""

    def __init__(self, body: nn.Module, channels: int, num_classes: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.body = body
        self.dropout = ChannelDropout(dropout)
        self.classifier = nn.Conv2d(channels, num_classes, 1)
        nn.init.normal_(self.classifier.weight, std=0.01)
        assert self.classifier.bias is not None
        nn.init.zeros_(self.classifier.bias)

    def forward(self, features: Tensor | Sequence[Tensor]) -> Tensor:
        # Dropout commutes with ReLU. In this order both run in place and backward keeps one map, not two.
        return self.classifier(self.dropout(self.body(features)).relu_())


def conv_head(
    in_channels: int, channels: int, num_classes: int, *, depth: int = 1, dropout: float = 0.1
) -> Head:
    """A head of ``depth`` 3x3 convolutions."""
    convs = [ConvNorm(channels if i else in_channels, channels, 3, relu=i < depth - 1) for i in range(depth)]
    return Head(nn.Sequential(*convs), channels, num_classes, dropout)


def listed_head(in_channels: int, channels: int, num_classes: int, *, depth: int = 1) -> Head:
    """One of several auxiliary heads. mmsegmentation leaves their classifiers at torch's initialisation."""
    head = conv_head(in_channels, channels, num_classes, depth=depth)
    head.classifier.reset_parameters()
    return head
