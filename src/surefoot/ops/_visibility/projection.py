"""The three lenses in float64 torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.ops._visibility.arguments import PINHOLE


def into_camera(points: Tensor, to_world: Tensor) -> Tensor:
    """The position is taken off first, so that far from the origin no digits are lost."""
    return (points.double() - to_world[:3, 3].double()) @ to_world[:3, :3].double()


def through_lens(local: Tensor, intrinsics: Sequence[float], size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The `(x, y)` of points in the camera's frame, and whether they are in front of it."""
    (x, y, z), distance = local.unbind(1), local.norm(dim=1)
    if not intrinsics:
        column = (size[1] - 1) * (1 - torch.atan2(y, x) / math.pi) / 2
        row = (size[0] - 1) * torch.atan2(torch.hypot(x, y), z) / math.pi
        return torch.stack([column, row], dim=1), distance > 0
    fx, fy, cx, cy = intrinsics[:PINHOLE]
    xi, k1, k2 = intrinsics[PINHOLE:] or (0, 0, 0)
    x, y = x / (z + xi * distance), y / (z + xi * distance)
    square = x * x + y * y
    distortion = 1 + k1 * square + k2 * square * square
    return torch.stack([fx * x * distortion + cx, fy * y * distortion + cy], dim=1), z > 0


def centre_pixels(pixels: Tensor, size: Sequence[int], mask: Tensor | None) -> Tensor:
    """The flat index of the pixel that holds each `(x, y)`, or -1 off the image or where `mask` is false."""
    column, row = (pixels + 0.5).floor().unbind(1)
    on_image = (column >= 0) & (column < size[1]) & (row >= 0) & (row < size[0])
    flat = torch.where(on_image, row * size[1] + column, -1).long()
    return flat if mask is None else torch.where(mask.flatten()[flat], flat, -1)
