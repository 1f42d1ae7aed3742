"""From rows of a prepared scene to the network's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch

from surefoot._engine.task import Batch
from surefoot.data._points.crops import Cropping
from surefoot.data._points.store import Prepared
from surefoot.data._points.voxels import distinct_cells
from surefoot.data.transforms._basic import jitter_colours

_GROUND_PERCENTILE = 10
_NOISE_VOXELS = 0.02  # 1 mm, at 5 cm.
_MOST_SHIFT = 100
_FEATURE_NOISE = 0.003


@dataclass(frozen=True)
class Augmentation:
    rotate: float
    scale: tuple[float, float]
    flip: bool
    colour_jitter: float


class Sample(NamedTuple):
    """`merged` is the voxel here of each row that was asked for, since turning brings some together."""

    cells: np.ndarray
    features: np.ndarray
    labels: np.ndarray
    merged: np.ndarray
    seen: dict[str, np.ndarray]


def make_sample(
    prepared: Prepared,
    rows: np.ndarray,
    cropping: Cropping | None,
    how: Augmentation | None,
    rng: np.random.Generator,
) -> Sample:
    voxels, size = prepared.voxels, prepared.voxels.size.item()
    points = voxels.points[rows].astype(np.float64)
    ground = np.percentile(points[:, 2], _GROUND_PERCENTILE) if len(rows) else 0.0
    if how and len(rows):
        points, ground = _moved(points - [*points[:, :2].mean(0), ground], size, how, rng), 0.0
    shift = rng.uniform(0, _MOST_SHIFT, 3) if how else 0
    cells = np.floor(points / size + shift).astype(np.int64)
    kept, merged = distinct_cells(cells)
    rows = rows[kept]
    features = np.column_stack([np.ones(len(rows)), points[kept, 2] - ground, voxels.attributes[rows]])
    seen = _seen(prepared, rows, cropping, how, rng) if cropping else {}
    return Sample(cells[kept], features.astype(np.float32), voxels.labels[rows], merged, seen)


def collate(samples: Sequence[Sample]) -> Batch:
    """`coords` and `features` make a `SparseTensor`, and those that start with `view_` a `ViewMapping`."""
    coords = [np.insert(sample.cells, 0, index, axis=1) for index, sample in enumerate(samples)]
    arrays = {
        "coords": np.concatenate(coords).astype(np.int32),
        "features": np.concatenate([sample.features for sample in samples]),
        "labels": np.concatenate([sample.labels for sample in samples]).astype(np.int64),
    }
    if samples[0].seen:
        arrays |= {
            name: np.concatenate([sample.seen[name] for sample in samples]) for name in samples[0].seen
        }
        arrays["view_starts"] = np.append(0, arrays.pop("view_counts").cumsum())
        crops, views = ([len(one.seen[name]) for one in samples] for name in ("images", "view_images"))
        arrays["view_images"] += np.repeat(np.cumsum(crops) - crops, views)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _moved(points: np.ndarray, size: float, how: Augmentation, rng: np.random.Generator) -> np.ndarray:
    yaw, stretch = rng.uniform(-how.rotate, how.rotate), rng.uniform(*how.scale, 3)
    if how.flip and rng.random() < 0.5:
        stretch[0] *= -1
    x, y, z = (points + rng.normal(0, _NOISE_VOXELS * size, points.shape)).T
    return (
        np.column_stack([np.cos(yaw) * x - np.sin(yaw) * y, np.sin(yaw) * x + np.cos(yaw) * y, z]) * stretch
    )


def _seen(
    prepared: Prepared,
    rows: np.ndarray,
    cropping: Cropping,
    how: Augmentation | None,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    views = prepared.views
    owners, own = views.of(rows)
    crops = cropping(prepared.scene.photos, owners, views.images[own], views.pixels[own], rng)
    features = views.features[own[crops.views]].astype(np.float32)
    if how:
        features += _FEATURE_NOISE * rng.standard_normal(features.shape, np.float32)
        flipped = how.flip & (rng.random(len(crops.images)) < 0.5)
        for image, flip in zip(crops.images, flipped, strict=True):
            jitter_colours(image, rng, how.colour_jitter)
            if flip:
                cv2.flip(image, 1, dst=image)
        mirrored = flipped[crops.owners]
        crops.pixels[mirrored, 0] = cropping.size[1] - 1 - crops.pixels[mirrored, 0]
    return {
        "images": crops.images,
        "view_counts": np.bincount(owners[crops.views], minlength=len(rows)),
        "view_images": crops.owners,
        "view_pixels": crops.pixels,
        "view_features": features,
    }
