"""The definition of what a camera sees."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.ops._visibility.arguments import PINHOLE, SWELL, SWELL_RANGE
from surefoot.ops._visibility.projection import centre_pixels, into_camera, through_lens


def visible_points(
    points: Tensor, to_world: Tensor, intrinsics: Tensor | None, size: Sequence[int],
    *, mask: Tensor | None = None, voxel_size: float = 0.05, min_range: float = 0.0, max_range: float = 20.0,
) -> Tensor:  # fmt: skip
    seen = torch.full((len(to_world), *size), -1, dtype=torch.int32)
    for camera, pose in enumerate(to_world):
        lens = [] if intrinsics is None else intrinsics[camera].tolist()
        local = into_camera(points, pose)
        distance, (pixels, in_front) = local.norm(dim=1), through_lens(local, lens, size)
        centres = centre_pixels(pixels, size, mask)
        kept = in_front & (centres >= 0) & (distance > min_range) & (distance < max_range)
        angle = (1 + SWELL * torch.exp(-distance / SWELL_RANGE)) * voxel_size / distance
        half = angle[:, None] * pixels_a_radian(local, lens, size) / 2
        low, high = ((pixels + side + 0.5).floor().clamp(0, max(size)).long() for side in (-half, half))

        nearest, winner = torch.full(tuple(size), math.inf), torch.full(tuple(size), -1)
        for point in kept.nonzero()[:, 0].tolist():
            splat = slice(low[point, 1], high[point, 1] + 1), slice(low[point, 0], high[point, 0] + 1)
            winner[splat][distance[point].float() < nearest[splat]] = point
            nearest[splat].clamp_(max=distance[point].float())
        for point in winner[winner >= 0].unique().tolist():
            seen[camera].view(-1)[centres[point]] = point
    return seen


def pixels_a_radian(local: Tensor, intrinsics: Sequence[float], size: Sequence[int]) -> Tensor:
    """Along x and y. A fisheye takes the greater of its radial and tangential magnifications at the point."""
    direction = local / local.norm(dim=1, keepdim=True)
    sine, cosine = direction[:, :2].norm(dim=1), direction[:, 2]
    if not intrinsics:
        return torch.stack([size[1] / (2 * math.pi * sine), torch.full_like(sine, size[0] / math.pi)], dim=1)
    focal = local.new_tensor(intrinsics[:2])
    if len(intrinsics) == PINHOLE:
        return focal.expand(len(local), 2)
    xi, k1, k2 = intrinsics[PINHOLE:]
    square = (sine / (cosine + xi)) ** 2
    tangential = (1 + k1 * square + k2 * square**2) / (cosine + xi)
    radial = (1 + 3 * k1 * square + 5 * k2 * square**2) * (1 + xi * cosine) / (cosine + xi) ** 2
    return focal * torch.maximum(radial, tangential)[:, None]
