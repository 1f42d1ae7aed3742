"""Generated yards, as a plain folder. Paving and lawn are equally flat, so only images tell them apart."""

from pathlib import Path

import numpy as np
from PIL import Image

from surefoot._files import write_text
from surefoot.data._io.clouds.writing import write_ply
from surefoot.data._locate import CLASS_LIST
from surefoot.data.points.scenes import Lens
from surefoot.data.points.simulation import Blocks, photograph, scan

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


def generate_yards(folder: Path, *, train: int, val: int, seed: int = 0) -> None:
    """A yard depends only on the seed, its split and its place in that split."""
    for part, (split, count) in enumerate([("train", train), ("val", val)]):
        for index in range(count):
            _write_yard(folder, f"{split}/{index:04d}", np.random.default_rng([seed, part, index]))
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
    cloud, cameras, images = (
        folder / f"clouds/{name}.ply",
        folder / f"cameras/{name}.txt",
        folder / "images" / name,
    )
    for path in (cloud.parent, cameras.parent, images):
        path.mkdir(parents=True, exist_ok=True)
    blocks, lines, scans = build_yard(rng), [], []
    for lens in LENSES:
        place = np.array([*rng.uniform(-1.6, 1.6, 2), _EYE_HEIGHT])
        pose = camera_pose(lens, place, rng.uniform(0, 2 * np.pi))
        Image.fromarray(photograph(blocks, lens, pose, rng)).save(
            images / f"{lens.model}.png", compress_level=1
        )
        values = " ".join(f"{value:.9g}" for value in (*lens.values, *pose[:3].flat))
        lines.append(f"{name}/{lens.model}.png {lens.model} {values}\n")
        scans.append(scan(blocks, place, _RAYS, rng))
    points, labels = map(np.concatenate, zip(*scans, strict=True))
    write_ply(
        cloud,
        {**dict(zip("xyz", points.T.astype(np.float32), strict=True)), "label": labels.astype(np.uint8)},
    )
    write_text(cameras, "".join(lines))
