"""The definition of bilinear resize."""

from collections.abc import Sequence

import torch
from torch import Tensor


def resize_bilinear(features: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    rows = _weights(features.shape[2], size[0], align_corners).to(features.device)
    columns = _weights(features.shape[3], size[1], align_corners).to(features.device)
    return rows @ features.double() @ columns.T


def _weights(source: int, output: int, align_corners: bool) -> Tensor:
    """A tent of width two around each output pixel's position in the source."""
    pixels = torch.arange(output, dtype=torch.float64)
    if align_corners:
        positions = pixels * (source - 1) / max(output - 1, 1)
    else:
        positions = ((pixels + 0.5) * source / max(output, 1) - 0.5).clamp(0, source - 1)
    return (1 - (positions[:, None] - torch.arange(source)).abs()).clamp(min=0)
