"""The definition of a neighbourhood's features."""

import torch
from torch import Tensor


def neighbourhood_features(points: Tensor, neighbours: int = 50) -> tuple[Tensor, ...]:
    points = points.detach().double()
    distances, members = (points[:, None] - points).norm(dim=2).sort(dim=1, stable=True)
    distances, members = distances[:, : neighbours + 1], members[:, : neighbours + 1]
    centred = points[members] - points[members].mean(1, keepdim=True)
    variances, axes = torch.linalg.eigh(centred.mT @ centred)
    s3, s2, s1 = variances.clamp(min=0).sqrt().unbind(1)
    shape = (torch.stack([s1 - s2, s2 - s3, s3], dim=1) / s1[:, None]).nan_to_num(0)
    normal = torch.where(axes[:, 2:, 0] < 0, -axes[:, :, 0], axes[:, :, 0])
    return members.int(), distances[:, -1:].flatten(), shape, normal
