"""Heatmaps on the CPU, in plain torch: all the windows' cells as one list."""

import torch
from torch import Tensor


def draw(peaks: Tensor, maps: Tensor) -> None:
    shape = torch.tensor(maps.shape[1:], device=peaks.device)
    sample, row = ((peaks >= 0).all(-1) & (peaks[..., :3] < shape).all(-1)).nonzero().T
    centre, label, radius = peaks[sample, row].long().split([2, 1, 1], 1)
    low = (centre - radius).clamp(min=0)
    sides = (centre + radius + 1).minimum(shape[:2]) - low
    areas = sides.prod(1)
    peak = torch.repeat_interleave(areas)
    place, columns = (
        torch.arange(len(peak), device=peak.device) - (areas.cumsum(0) - areas)[peak],
        sides[peak, 1],
    )
    cell = low[peak] + torch.stack([place // columns, place % columns], 1)
    values = (-18 * (cell - centre[peak]).square().sum(1) / (2.0 * radius[peak, 0] + 1) ** 2).exp()
    index = ((sample[peak] * shape[0] + cell[:, 0]) * shape[1] + cell[:, 1]) * shape[2] + label[peak, 0]
    maps.view(-1).scatter_reduce_(0, index, values.float(), "amax")
