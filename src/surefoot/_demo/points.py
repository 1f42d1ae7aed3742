"""Generated yards, as a plain folder. Paving and lawn are equally flat, so only images tell them apart."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot._demo import numbered, save
from surefoot._demo.lidar import ray_distances
from surefoot._files import write_text
from surefoot.data._io.calibration import Lens
from surefoot.data._io.ply_pcd import write_ply
from surefoot.data._registry import CLASS_LIST

CLASSES = ("paving", "lawn", "building", "car", "tree", "pole")
LENSES = (
    Lens("equirectangular", (), (96, 192)),
    Lens("fisheye", (72, 72, 47.5, 47.5, 1.5, 0, 0), (96, 96)),
    Lens("pinhole", (80, 80, 95.5, 30), (96, 192)),
)
_PAVING, _LAWN, _BUILDING, _CAR, _TREE, _POLE = range(len(CLASSES))
_COLOURS = np.array(
    [(110, 110, 116), (90, 160, 70), (190, 150, 120), (170, 50, 50), (30, 95, 45), (215, 215, 90)]
)
_PLOT, _PLOTS = 4.0, (-1, 0, 1)
_EYE_HEIGHT, _RAYS = 2.6, 5000
_LEVEL_CAMERA = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # It looks along x.
_SKY = (176, 206, 232)
_PIXEL_NOISE, _RANGE_NOISE = 5, 0.01
_STEEPEST, _HIGHEST = 0.85, 0.45  # The sines of a scanner's field of view.


class Blocks(NamedTuple):
    """`(K, 7)` boxes, with the class and the RGB colour of each."""

    boxes: np.ndarray
    labels: np.ndarray
    colours: np.ndarray


def generate_yards(folder: Path, *, train: int, val: int, seed: int = 0) -> None:
    for split, number, rng in numbered(train, val, seed):
        _write_yard(folder, f"{split}/{number:04d}", rng)
    write_text(folder / CLASS_LIST, "".join(f"{name}\n" for name in CLASSES))


def build_yard(rng: np.random.Generator) -> Blocks:
    """Three plots by three, with nothing on the middle one."""
    parts: list[tuple[int, tuple[float, ...]]] = []
    things = iter(rng.permutation([_BUILDING, _BUILDING, _CAR, _CAR, _TREE, _TREE, _POLE, _POLE]))
    for column in _PLOTS:
        for row in _PLOTS:
            x, y = _PLOT * column, _PLOT * row
            parts.append((rng.choice([_PAVING, _LAWN]), (x, y, -0.5, _PLOT, _PLOT, 1, 0)))
            if column or row:
                label, place = next(things), rng.uniform(-0.4, 0.4, 2) + np.array([x, y])
                yaw = rng.uniform(0, np.pi)
                parts += [(label, (*place, *shape, yaw)) for shape in _shapes(label, rng.uniform(0.85, 1.15))]
    labels, boxes = map(np.array, zip(*parts, strict=True))
    return Blocks(boxes, labels, _COLOURS[labels] * rng.uniform(0.85, 1.15, (len(labels), 1)))


def camera_pose(lens: Lens, place: np.ndarray, yaw: float) -> np.ndarray:
    cos, sin = np.cos(yaw), np.sin(yaw)
    pose = np.array([[cos, -sin, 0, place[0]], [sin, cos, 0, place[1]], [0, 0, 1, place[2]], [0, 0, 0, 1]])
    if lens.model != "equirectangular":
        pose[:3, :3] = pose[:3, :3] @ _LEVEL_CAMERA
    return pose


def _shapes(label: int, scale: float) -> np.ndarray:
    """Each block's z, dx, dy and dz."""
    shapes = {
        _BUILDING: [(1.75, 2.6, 2.2, 3.5)],
        _CAR: [(0.45, 3.0, 1.4, 0.7), (1.05, 1.6, 1.2, 0.5)],
        _TREE: [(0.8, 0.3, 0.3, 1.6), (2.4, 1.6, 1.6, 1.6)],
        _POLE: [(1.9, 0.25, 0.25, 3.8)],
    }
    return scale * np.array(shapes[label])


def _write_yard(folder: Path, name: str, rng: np.random.Generator) -> None:
    blocks, lines, scans = build_yard(rng), [], []
    for lens in LENSES:
        place = np.array([*rng.uniform(-1.6, 1.6, 2), _EYE_HEIGHT])
        pose = camera_pose(lens, place, rng.uniform(0, 2 * np.pi))
        save(folder / f"images/{name}/{lens.model}.png", photograph(blocks, lens, pose, rng))
        values = " ".join(f"{value:.9g}" for value in (*lens.values, *pose[:3].flat))
        lines.append(f"{name}/{lens.model}.png {lens.model} {values}\n")
        scans.append(scan(blocks, place, _RAYS, rng))
    points, labels = map(np.concatenate, zip(*scans, strict=True))
    cloud, axes = folder / f"clouds/{name}.ply", dict(zip("xyz", points.T.astype(np.float32), strict=True))
    cloud.parent.mkdir(parents=True, exist_ok=True)
    write_ply(cloud, axes | {"label": labels.astype(np.uint8)})
    save(folder / f"cameras/{name}.txt", "".join(lines))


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
