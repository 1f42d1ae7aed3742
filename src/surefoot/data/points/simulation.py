"""A yard made of blocks, and what a scanner and each kind of camera would record of it."""

from typing import NamedTuple

import numpy as np

from surefoot.data.lidar.simulation import ray_distances
from surefoot.data.points.scenes import Lens

_SKY = (176, 206, 232)
_PIXEL_NOISE, _RANGE_NOISE = 5, 0.01
_STEEPEST, _HIGHEST = 0.85, 0.45  # The sines of a scanner's field of view.


class Blocks(NamedTuple):
    """`(K, 7)` boxes, with the class and the RGB colour of each."""

    boxes: np.ndarray
    labels: np.ndarray
    colours: np.ndarray


def scan(
    blocks: Blocks, place: np.ndarray, rays: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """`(P, 3)` points, and their classes."""
    up, around = rng.triangular(-_STEEPEST, -0.2, _HIGHEST, rays), rng.uniform(0, 2 * np.pi, rays)
    level = np.sqrt(1 - up**2)
    directions = np.stack([level * np.cos(around), level * np.sin(around), up])
    struck, reach = _cast(blocks, place, directions)
    hit = np.isfinite(reach)
    return place + (directions[:, hit] * rng.normal(reach[hit], _RANGE_NOISE)).T, blocks.labels[struck[hit]]


def photograph(blocks: Blocks, lens: Lens, pose: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`(H, W, 3)` uint8. Pixels outside a fisheye's circle are black."""
    assert lens.size
    directions = pose[:3, :3] @ _rays(lens, *np.indices(lens.size).reshape(2, -1))
    lit = np.isfinite(directions).all(0)
    struck, reach = _cast(blocks, pose[:3, 3], directions[:, lit])
    colours = np.where(np.isfinite(reach)[:, None], blocks.colours[struck], _SKY)
    image = np.zeros((len(lit), 3), np.uint8)
    image[lit] = rng.normal(colours, _PIXEL_NOISE).clip(0, 255)
    return image.reshape(*lens.size, 3)


def _cast(blocks: Blocks, place: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distances = np.stack([ray_distances(box - np.pad(place, (0, 4)), directions) for box in blocks.boxes])
    return distances.argmin(0), distances.min(0)


def _rays(lens: Lens, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`(3, N)` unit vectors in the camera's frame. A fisheye's k1 and k2 are taken as 0."""
    assert lens.size
    if lens.model == "equirectangular":
        polar, around = np.pi * rows / (lens.size[0] - 1), np.pi * (1 - 2 * columns / (lens.size[1] - 1))
        return np.stack([np.sin(polar) * np.cos(around), np.sin(polar) * np.sin(around), np.cos(polar)])
    fx, fy, cx, cy, xi = (*lens.values, 0)[:5]
    x, y = (columns - cx) / fx, (rows - cy) / fy
    squared = x**2 + y**2
    with np.errstate(invalid="ignore"):
        length = (xi + np.sqrt(1 + (1 - xi**2) * squared)) / (1 + squared)
    return np.stack([length * x, length * y, length - xi])
