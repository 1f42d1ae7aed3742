"""A street made of blocks on level ground, and what a LiDAR and a camera would record of it."""

from typing import NamedTuple

import cv2
import numpy as np

from surefoot.data.lidar.boxes import corners
from surefoot.data.lidar.camera import Camera

GROUND = -1.73
NOTHING = -1

_ELEVATIONS = np.radians(np.linspace(2, -15, 32))
_AZIMUTHS = np.radians(np.linspace(-42, 42, 192))
_REACH = 40.0
_RANGE_NOISE = 0.015
_GROUND_REFLECTANCE = 0.25
_SKY, _ROAD = (176, 206, 232), (104, 106, 110)
# The corners of each face but the underside, and how brightly it is lit.
_FACES = np.array([(0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (3, 0, 4, 7), (4, 5, 6, 7)])
_LIGHT = (0.9, 0.7, 0.6, 0.8, 1.0)


class Blocks(NamedTuple):
    """`(K, 7)` boxes; for each its reflectance, its RGB colour and the number of the thing it is part of."""

    boxes: np.ndarray
    reflectances: np.ndarray
    colours: np.ndarray
    owners: np.ndarray


def scan(blocks: Blocks, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`(P, 4)` float32 points, and for each thing the share of the rays towards it that others stop."""
    up, around = (grid.ravel() for grid in np.meshgrid(_ELEVATIONS, _AZIMUTHS, indexing="ij"))
    around = around + rng.uniform(0, _AZIMUTHS[1] - _AZIMUTHS[0])
    rays = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)])
    ground = np.where(rays[2] < 0, GROUND / rays[2], np.inf)
    distances = np.stack([*(ray_distances(box, rays) for box in blocks.boxes), ground])
    first, reach = distances.argmin(0), distances.min(0)

    struck = np.append(blocks.owners, NOTHING)[first]
    hidden = np.zeros(blocks.owners.max(initial=NOTHING) + 1)
    for owner in range(len(hidden)):
        towards = np.isfinite(distances[:-1][blocks.owners == owner]).any(0)
        hidden[owner] = 1 - np.count_nonzero(struck == owner) / max(1, towards.sum())

    seen = reach < _REACH
    places = rays[:, seen] * rng.normal(reach[seen], _RANGE_NOISE)
    reflectance = rng.normal(np.append(blocks.reflectances, _GROUND_REFLECTANCE)[first[seen]], 0.04)
    return np.column_stack([*places, reflectance.clip(0, 1)]).astype(np.float32), hidden


def photograph(blocks: Blocks, camera: Camera) -> np.ndarray:
    """`(H, W, 3)` uint8. Every block must be in front of the camera."""
    image = np.empty((*camera.size, 3), np.uint8)
    horizon = round(camera.project(np.array([[1e4, 0, GROUND]]))[0, 1])
    image[:horizon], image[horizon:] = _SKY, _ROAD
    distances = np.hypot(*blocks.boxes[:, :2].T)
    of_thing = np.bincount(blocks.owners, distances) / np.bincount(blocks.owners)
    # Far things first, and each from the ground up.
    for block in np.lexsort([blocks.boxes[:, 2], -of_thing[blocks.owners]]):
        faces = corners(blocks.boxes[block, None])[0, _FACES]
        for face, light in zip(faces, _LIGHT, strict=True):
            centre = face.mean(0)
            if (centre - blocks.boxes[block, :3]) @ centre < 0:  # it faces us
                outline = camera.project(face).round().astype(np.int32)
                cv2.fillConvexPoly(image, outline, (light * blocks.colours[block]).tolist())
    return image


def ray_distances(box: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """How far each ray from the origin goes before it enters `box`, or infinity."""
    cos, sin = np.cos(box[6]), np.sin(box[6])

    def turned(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        return np.array([cos * x + sin * y, cos * y - sin * x, z]).reshape(3, -1)

    centre, half, directions = turned(*box[:3]), box[3:6, None] / 2, turned(*rays)
    with np.errstate(divide="ignore"):
        one, other = (centre - half) / directions, (centre + half) / directions
    enters, leaves = np.minimum(one, other).max(0), np.maximum(one, other).min(0)
    return np.where((enters > 0) & (enters <= leaves), enters, np.inf)
