"""Generated streets in KITTI's layout, small enough for a detector to learn on a CPU."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from surefoot._files import write_text
from surefoot.data.lidar.boxes import points_of_boxes
from surefoot.data.lidar.calibration import USUAL_IMAGE_SIZE
from surefoot.data.lidar.camera import Camera
from surefoot.data.lidar.kitti_objects import KittiObjects, write_objects
from surefoot.data.lidar.simulation import GROUND, Blocks, photograph, scan

POINT_RANGE = (0.0, -12.8, -3.0, 25.6, 12.8, 1.0)

_PROJECTION = np.array([[720.0, 0, 620, 44], [0, 720, 175, 0], [0, 0, 1, 0]])
_AXES = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])
_PLACES_TRIED = 20
_OCCLUSION_LEVELS = (0.15, 0.5, 0.8)
_LEAST_POINTS = 5  # of an object that gets a label
_UNLABELLED = ""


class _Part(NamedTuple):
    """In shares of the thing's box: from its back, about its middle and from its underside."""

    along: tuple[float, float]
    width: float
    up: tuple[float, float]
    reflectance: float
    colour: tuple[int, int, int] | None = None  # None takes the thing's own


class _Kind(NamedTuple):
    name: str
    counts: tuple[int, int]
    size: tuple[float, float, float]
    parts: tuple[_Part, ...]


_DARK, _SKIN = (45, 50, 60), (222, 178, 146)
# A label is a little larger than its object. Each object's front differs from its back.
_CAR = (
    _Part((0.12, 0.88), 0.9, (0, 0.15), 0.05, _DARK),
    _Part((0.015, 0.985), 0.94, (0.15, 0.6), 0.55),
    _Part((0.06, 0.62), 0.86, (0.6, 0.98), 0.1, (70, 96, 120)),
    _Part((0.01, 0.02), 0.8, (0.35, 0.55), 0.95, (200, 30, 30)),
)
_PEDESTRIAN = (
    _Part((0.05, 0.95), 0.5, (0, 0.48), 0.35, _DARK),
    _Part((0.25, 0.7), 0.9, (0.48, 0.85), 0.45),
    _Part((0.4, 0.7), 0.35, (0.85, 0.98), 0.4, _SKIN),
)
_CYCLIST = (
    _Part((0.02, 0.98), 0.25, (0, 0.48), 0.7, _DARK),
    _Part((0.2, 0.5), 0.9, (0.48, 0.85), 0.45),
    _Part((0.4, 0.55), 0.35, (0.85, 0.98), 0.4, _SKIN),
)
_KINDS = (
    _Kind("Car", (2, 5), (3.9, 1.6, 1.56), _CAR),
    _Kind("Pedestrian", (1, 3), (0.8, 0.6, 1.73), _PEDESTRIAN),
    _Kind("Cyclist", (1, 3), (1.76, 0.6, 1.73), _CYCLIST),
    _Kind(_UNLABELLED, (0, 2), (0.2, 0.2, 3.5), (_Part((0, 1), 1, (0, 1), 0.6, (150, 150, 150)),)),
    _Kind(_UNLABELLED, (0, 1), (1.6, 1.2, 0.7), (_Part((0, 1), 1, (0, 1), 0.3, (70, 120, 60)),)),
)


def generate_streets(folder: Path, *, train: int, val: int, seed: int = 0) -> None:
    """Write `training/` and `ImageSets/`. Every object lies within `POINT_RANGE`.

    A frame depends only on the seed, its split and its place in that split.
    """
    for name in ("velodyne", "calib", "label_2", "image_2"):
        (folder / "training" / name).mkdir(parents=True, exist_ok=True)
    (folder / "ImageSets").mkdir(exist_ok=True)
    for part, (split, start, count) in enumerate([("train", 0, train), ("val", train, val)]):
        names = [f"{start + index:06d}" for index in range(count)]
        for index, name in enumerate(names):
            _write_frame(folder / "training", name, np.random.default_rng([seed, part, index]))
        write_text(folder / "ImageSets" / f"{split}.txt", "".join(f"{name}\n" for name in names))


def _write_frame(folder: Path, name: str, rng: np.random.Generator) -> None:
    camera = _camera(rng)
    kinds, boxes = _place(rng)
    blocks = _blocks(kinds, boxes, rng)
    points, hidden = scan(blocks, rng)
    points.tofile(folder / "velodyne" / f"{name}.bin")
    Image.fromarray(photograph(blocks, camera)).save(folder / "image_2" / f"{name}.png", compress_level=1)
    write_objects(folder / "label_2" / f"{name}.txt", _labels(kinds, boxes, hidden, points, camera))
    rows = {f"P{number}": camera.projection for number in range(4)}
    rows |= {"R0_rect": np.eye(3), "Tr_velo_to_cam": camera.from_lidar[:3], "Tr_imu_to_velo": np.eye(3, 4)}
    lines = [f"{key}: {' '.join(f'{value:.12e}' for value in matrix.flat)}\n" for key, matrix in rows.items()]
    (folder / "calib" / f"{name}.txt").write_text("".join(lines), encoding="utf-8")


def _camera(rng: np.random.Generator) -> Camera:
    """A little in front of the LiDAR and below it, and never quite in line with it."""
    pitch = rng.uniform(-0.01, 0.01)
    tilt = np.array([[1, 0, 0], [0, np.cos(pitch), -np.sin(pitch)], [0, np.sin(pitch), np.cos(pitch)]])
    from_lidar = np.eye(4)
    from_lidar[:3, :3], from_lidar[:3, 3] = tilt @ _AXES, (0, -0.08, -0.27)
    return Camera(_PROJECTION, from_lidar, USUAL_IMAGE_SIZE)


def _place(rng: np.random.Generator) -> tuple[list[_Kind], np.ndarray]:
    kinds: list[_Kind] = []
    boxes = np.empty((0, 7))
    for kind in _KINDS:
        for _ in range(rng.integers(*kind.counts, endpoint=True)):
            size = np.multiply(kind.size, rng.uniform(0.93, 1.07, 3))
            for _ in range(_PLACES_TRIED):
                x, y = rng.uniform((7, -10), (23, 10))
                reaches = (np.hypot(*boxes[:, 3:5].T) + np.hypot(*size[:2])) / 2
                if abs(y) < 0.7 * x and (np.hypot(*(boxes[:, :2] - (x, y)).T) > reaches).all():
                    box = (x, y, GROUND + size[2] / 2, *size, rng.uniform(-np.pi, np.pi))
                    kinds, boxes = [*kinds, kind], np.vstack([boxes, box])
                    break
    return kinds, boxes


def _blocks(kinds: list[_Kind], boxes: np.ndarray, rng: np.random.Generator) -> Blocks:
    rows = []
    for owner, (kind, (x, y, _, length, width, height, yaw)) in enumerate(zip(kinds, boxes, strict=True)):
        paint = rng.uniform(60, 250, 3)
        for (back, front), share, (low, high), reflectance, colour in kind.parts:
            ahead = length * (back + front - 1) / 2
            centre = (x + ahead * np.cos(yaw), y + ahead * np.sin(yaw), GROUND + height * (low + high) / 2)
            box = (*centre, length * (front - back), width * share, height * (high - low), yaw)
            rows.append((box, reflectance, colour or paint, owner))
    return Blocks(*map(np.array, zip(*rows, strict=True)))


def _labels(
    kinds: list[_Kind], boxes: np.ndarray, hidden: np.ndarray, points: np.ndarray, camera: Camera
) -> KittiObjects:
    """Every box's centre is in view, so the camera keeps them all."""
    names = np.array([kind.name for kind in kinds])
    objects = camera.to_objects(boxes, names.tolist(), np.ones(len(boxes)))
    shown, whole = (
        (box[:, 2:] - box[:, :2]).prod(1) for box in (objects.image_boxes, camera.outlines(boxes))
    )
    objects.truncation[:] = 1 - shown / whole
    objects.occlusion[:] = np.digitize(hidden, _OCCLUSION_LEVELS)
    counts = np.array([len(rows) for rows in points_of_boxes(points, boxes)])
    return replace(objects, scored=False).select((names != _UNLABELLED) & (counts >= _LEAST_POINTS))
