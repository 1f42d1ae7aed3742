"""The feature pyramid, and pooling from it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.ops import roi_align_rotated

# The backbone gives the first four. The last is every other cell of the one before.
STRIDES = (4, 8, 16, 32, 64)
BACKBONE_STRIDES = STRIDES[:-1]


class FeaturePyramid(nn.Module):
    """From maps that halve exactly, finest first, to `width` channels at each of `STRIDES`."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(glorot_initialised(nn.Conv2d(each, width, 1)) for each in channels)
        self.output = nn.ModuleList(
            glorot_initialised(nn.Conv2d(width, width, 3, padding=1)) for _ in channels
        )

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        merged, levels = None, []
        for index in reversed(range(len(stages))):
            lateral = self.lateral[index](stages[index])
            merged = lateral if merged is None else _add_enlarged(lateral, merged)
            levels.append(self.output[index](merged).contiguous(memory_format=torch.channels_last))
        return [*reversed(levels), F.max_pool2d(levels[0], 1, 2)]


def pool(
    levels: Sequence[Tensor], boxes: Tensor, bins: int, samples: int, chosen: Tensor | None = None
) -> Tensor:
    """`(B, K, bins, bins, C)` features in `(B, K, 5)` boxes, from the `chosen` levels or else by size."""
    batch, count, _ = boxes.shape
    image = torch.arange(batch, device=boxes.device, dtype=boxes.dtype).view(batch, 1, 1).expand(-1, count, 1)
    rois = torch.cat([image, boxes], -1).flatten(0, 1)
    scales = [1 / stride for stride in STRIDES[: len(levels)]]
    pooled = roi_align_rotated(
        levels, rois, bins, scales, samples, levels=None if chosen is None else chosen.flatten()
    )
    return pooled.permute(0, 2, 3, 1).unflatten(0, (batch, count))


def glorot_initialised(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def initialise_quietly(layer: nn.Conv2d | nn.Linear, deviation: float) -> None:
    """So that the first predictions are near zero."""
    nn.init.normal_(layer.weight, std=deviation)
    nn.init.zeros_(layer.get_parameter("bias"))


def _add_enlarged(fine: Tensor, coarse: Tensor) -> Tensor:
    """By broadcasting. `interpolate` would build the enlarged map, and under autocast in float32."""
    batch, channels, height, width = coarse.shape
    quads = fine.permute(0, 2, 3, 1).reshape(batch, height, 2, width, 2, channels)
    total = quads + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
    return total.reshape(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
