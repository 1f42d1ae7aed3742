"""The definition of a heatmap: every Gaussian over the whole map."""

from collections.abc import Sequence

import torch
from torch import Tensor


def draw_heatmaps(peaks: Tensor, shape: Sequence[int]) -> Tensor:
    maps = torch.zeros(len(peaks), *shape, dtype=torch.float64)
    for sample, own in enumerate(peaks.tolist()):
        for y, x, label, radius in own:
            if all(0 <= index < size for index, size in zip((y, x, label), shape, strict=True)):
                down, across = torch.arange(shape[0]).double()[:, None] - y, torch.arange(shape[1]) - x
                gaussian = (-(down**2 + across**2) / (2 * ((2 * radius + 1) / 6) ** 2)).exp()
                gaussian *= (down.abs() <= radius) & (across.abs() <= radius)
                maps[sample, ..., label] = maps[sample, ..., label].maximum(gaussian)
    return maps
