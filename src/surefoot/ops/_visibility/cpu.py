"""The z-buffer in Numba, a camera at a time on each thread."""

import math

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._visibility.arguments import FISHEYE, SWELL, SWELL_RANGE

_NANOSECONDS_A_POINT, _NANOSECONDS_A_PIXEL = 20, 2
_NOTHING = 2**63 - 1
_POINT_BITS = 2**32 - 1


def find_seen(points: Tensor, cameras: Tensor, lens: int, usable: Tensor, seen: Tensor) -> None:
    each = _NANOSECONDS_A_POINT * len(points) + _NANOSECONDS_A_PIXEL * usable.numel()
    arguments = (points.numpy(), cameras.numpy(), lens, usable.numpy(), seen.flatten(1).numpy())
    parallel_for(_find_seen, len(cameras), *arguments, nanoseconds_each=each)


@register_jitable(error_model="numpy")
def _through_lens(
    camera: np.ndarray, lens: int, x: float, y: float, z: float, height: int, width: int
) -> tuple[float, float, float, float]:
    """Where a unit direction falls, and the pixels a radian there along each axis."""
    if lens == 0:
        sine = math.sqrt(x * x + y * y)
        column = (width - 1) * (1 - math.atan2(y, x) / math.pi) / 2
        return (
            column,
            (height - 1) * math.atan2(sine, z) / math.pi,
            width / (2 * math.pi * sine),
            height / math.pi,
        )
    fx, fy, xi, k1, k2 = camera[12], camera[13], camera[16], camera[17], camera[18]
    shrink = 1 / (z + xi)
    square = (x * x + y * y) * shrink * shrink
    tangential = (1 + square * (k1 + square * k2)) * shrink
    radial = (1 + square * (3 * k1 + square * 5 * k2)) * (1 + xi * z) * shrink * shrink
    zoom = max(radial, tangential) if lens == FISHEYE else 1.0
    return fx * x * tangential + camera[14], fy * y * tangential + camera[15], fx * zoom, fy * zoom


@register_jitable(error_model="numpy")
def _covered(centre: float, extent: float, pixels: int) -> tuple[int, int]:
    half = min(extent / 2, pixels) if extent > 0 else 0.0
    return int(max(centre - half + 0.5, 0.0)), min(int(centre + half + 0.5) + 1, pixels)


@cpu_kernel
def _find_seen(
    start: int, stop: int, points: np.ndarray, cameras: np.ndarray, lens: int, usable: np.ndarray,
    seen: np.ndarray,
) -> None:  # fmt: skip
    """The buffer holds a distance's float32 bits above the point's index, so the least key wins."""
    height, width = usable.shape
    buffer, centres = np.empty(height * width, np.int64), np.empty(len(points), np.int32)
    for index in range(start, stop):
        camera = cameras[index]
        buffer.fill(_NOTHING)
        for point in range(len(points)):
            dx, dy, dz = (
                points[point, 0] - camera[3],
                points[point, 1] - camera[7],
                points[point, 2] - camera[11],
            )
            x = dx * camera[0] + dy * camera[4] + dz * camera[8]
            y = dx * camera[1] + dy * camera[5] + dz * camera[9]
            z = dx * camera[2] + dy * camera[6] + dz * camera[10]
            distance = math.sqrt(x * x + y * y + z * z)
            if not (camera[20] < distance < camera[21] and (z > 0 or lens == 0)):
                continue
            u, v, across, down = _through_lens(
                camera, lens, x / distance, y / distance, z / distance, height, width
            )
            if not (0 <= u + 0.5 < width and 0 <= v + 0.5 < height and usable[int(v + 0.5), int(u + 0.5)]):
                continue
            centres[point] = int(v + 0.5) * width + int(u + 0.5)
            angle = (1 + SWELL * math.exp(-distance / SWELL_RANGE)) * camera[19] / distance
            (left, right), (top, bottom) = (
                _covered(u, angle * across, width),
                _covered(v, angle * down, height),
            )
            key = np.int64(np.float32(distance).view(np.int32)) << 32 | point
            for row in range(top, bottom):
                line = buffer[row * width + left : row * width + right]
                for column in range(len(line)):
                    line[column] = min(line[column], key)
        for key in buffer:
            if key != _NOTHING:
                winner = key & _POINT_BITS
                seen[index, centres[winner]] = max(seen[index, centres[winner]], winner)
