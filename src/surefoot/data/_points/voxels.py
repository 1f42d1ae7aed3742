"""A scene as voxels, with the pixels that see them.

The voxels' order makes any upright cylinder cheap to read, and training maps just the rows that it needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from surefoot.data._io.calibration import Lens
from surefoot.data._io.images import read_image
from surefoot.data._points.dataset import Cloud, Scene
from surefoot.data._points.features import SWITCHED, features_of, values_of
from surefoot.data._points.labels import UNLABELLED, LabelTable
from surefoot.data._points.photos import Photo
from surefoot.data._report import first_few
from surefoot.errors import InputError
from surefoot.structures import map_views

COLUMN_VOXELS = 16  # The side of the upright columns by which voxels are sorted.
_CENTRE_VOXELS = 6  # The side of the cells that each offer one centre a class.
MOST_VOXELS_A_SIDE = 2**20
_IMAGES_COMPARED = 5


class Views(NamedTuple):
    """A `ViewMapping`, in small types: voxel `n` has the views from `starts[n]` to `starts[n + 1]`."""

    starts: np.ndarray
    images: np.ndarray
    pixels: np.ndarray
    features: np.ndarray

    @classmethod
    def none(cls, voxels: int) -> "Views":
        views = np.empty(0, np.int32), np.empty((0, 2), np.int32), np.empty((0, 8), np.float16)
        return cls(np.zeros(voxels + 1, np.int32), *views)

    def of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The views of some voxels: the place in `rows` that each is of, and its own row."""
        first = self.starts[rows].astype(np.int64)
        counts = self.starts[rows + 1] - first
        return np.repeat(np.arange(len(rows)), counts), _ranges(first, counts)


@dataclass(frozen=True)
class Voxels:
    """Every field is an array, so that it can be memory-mapped.

    Attributes:
        size: A voxel's side.
        origin: In float64, where `points` count from. It is below all of them.
        points: The mean of each voxel's points, and `attributes` of theirs.
        labels: Its commonest label, not counting points that have none.
        of_points: The voxel of each point of the file, or -1 if it is not finite.
        point_labels: The label of each point of the file.
        columns: The numbers of the columns that hold voxels, rising, and `column_starts` their first rows.
        centres: Rows of voxels spread evenly over each class, whose own begin at `centre_starts`.
    """

    size: np.ndarray
    origin: np.ndarray
    points: np.ndarray
    attributes: np.ndarray
    labels: np.ndarray
    of_points: np.ndarray
    point_labels: np.ndarray
    columns: np.ndarray
    column_starts: np.ndarray
    centres: np.ndarray
    centre_starts: np.ndarray

    def __len__(self) -> int:
        return len(self.points)

    def cylinder(self, centre: np.ndarray, radius: float) -> np.ndarray:
        """The rows within `radius` of the vertical through `(x, y)`. Only nearby columns are read."""
        side = self.size.item() * COLUMN_VOXELS
        reach = radius + self.size.item()  # A mean may round into the next column.
        ends = np.floor(np.stack([centre - reach, centre + reach]) / side)
        low, high = ends.clip(0, MOST_VOXELS_A_SIDE // COLUMN_VOXELS).astype(np.int64)
        strips = np.arange(low[0], high[0] + 1) * MOST_VOXELS_A_SIDE
        places = np.searchsorted(self.columns, [strips + low[1], strips + high[1] + 1])
        first, last = self.column_starts[places]
        rows = _ranges(first, last - first)
        return rows[np.square(self.points[rows, :2] - centre).sum(1) <= radius**2]

    def grid(self, spacing: float) -> np.ndarray:
        """`(K, 2)`: the nodes of a square grid that are the nearest to some voxel."""
        nodes = np.rint(self.points[:, :2] / spacing).astype(np.int64)
        return nodes[np.unique(_keys(nodes), return_index=True)[1]] * spacing


def voxelize(
    points: np.ndarray,
    attributes: np.ndarray,
    labels: np.ndarray,
    size: float,
    classes: int,
    source: Path,
    origin: np.ndarray | None = None,
) -> Voxels:
    """The parts of one cloud are given its `origin`, so that they share a grid."""
    finite = np.flatnonzero(np.isfinite(points).all(1))
    places = points[finite].astype(np.float64)
    if origin is None:
        origin = places.min(0) if len(places) else np.zeros(3)
    places -= origin
    check_extent(places.max(initial=0), size, source)
    cells = (places / size).astype(np.int64)
    columns, inner = np.divmod(cells[:, :2], COLUMN_VOXELS)
    keys = _keys(np.column_stack([columns, cells[:, 2], inner]))
    _, first, owners, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    means = np.empty((len(first), 3 + attributes.shape[1]), np.float32)
    for index, values in enumerate([*places.T, *attributes[finite].T]):
        means[:, index] = np.bincount(owners, values, len(first)) / counts
    of_points = np.full(len(points), -1, np.int32)
    of_points[finite] = owners
    voxel_labels = _commonest(owners, labels[finite], len(first), classes)
    numbers, starts = np.unique(columns[first] @ [MOST_VOXELS_A_SIDE, 1], return_index=True)
    return Voxels(
        np.array([size]),
        origin,
        means[:, :3].copy(),
        means[:, 3:].copy(),
        voxel_labels,
        of_points,
        labels,
        numbers,
        np.append(starts, len(first)),
        *_centres(cells[first], voxel_labels, classes),
    )


def check_extent(extent: float, size: float, source: Path) -> None:
    if not extent < size * MOST_VOXELS_A_SIDE:
        problem = f"is {extent:.3g} across, past the limit of {MOST_VOXELS_A_SIDE:,} voxels of {size:g}"
        hint = "Use metres, remove stray points, or raise voxel_size."
        raise InputError(problem, source=source, argument="voxel_size", hint=hint)


def distinct_cells(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row in each cell, and for each row the place of its cell among those."""
    return np.unique(_keys(cells - cells.min(0, initial=0)), return_index=True, return_inverse=True)[1:]


def _keys(cells: np.ndarray) -> np.ndarray:
    """Whole numbers that sort as the rows do, which must not be negative."""
    return np.ravel_multi_index(tuple(cells.T), tuple(cells.max(0, initial=0) + 1))


def _commonest(owners: np.ndarray, labels: np.ndarray, voxels: int, classes: int) -> np.ndarray:
    known = labels != UNLABELLED
    pairs, counts = np.unique(owners[known] * classes + labels[known], return_counts=True)
    best = np.full(voxels, -1)
    np.maximum.at(best, pairs // max(classes, 1), counts * classes + pairs % max(classes, 1))
    return np.where(best < 0, UNLABELLED, best % max(classes, 1)).astype(np.int16)


def _centres(cells: np.ndarray, labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.flatnonzero(labels != UNLABELLED)
    coarse = distinct_cells(cells[rows] // _CENTRE_VOXELS)[1]
    rows = rows[distinct_cells(np.column_stack([labels[rows], coarse]))[0]]
    return rows.astype(np.int32), np.searchsorted(labels[rows], np.arange(classes + 1))


def _ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


class Prepared(NamedTuple):
    """The images of `views` count the scene's photos."""

    scene: Scene
    voxels: Voxels
    views: Views


@dataclass(frozen=True)
class Preparation:
    """All that, besides a scene, decides its voxels and views. Without a `table`, labels are not read."""

    voxel_size: float
    attributes: tuple[str, ...]
    max_range: float
    table: LabelTable | None
    offsets: Mapping[str, float] = field(default_factory=dict)  # To take off some `attributes`.

    def values(self, scene: Scene, columns: dict[str, np.ndarray]) -> np.ndarray:
        """`(P, width)`: the attributes of each point."""
        found = features_of(columns)
        if missing := [name for name in self.attributes if name not in found]:
            problem = f"has no {missing[0]}, which the model takes; it has {first_few([*'xyz', *found], 20)}"
            setting = f"{missing[0]}=false" if missing[0] in SWITCHED else "other features="
            hint = f"Add it to the cloud, name the file's columns with columns=, or train with {setting}."
            raise InputError(problem, source=scene.source, hint=hint)
        values = (
            (values_of(columns, name) - self.offsets.get(name, 0)).astype(np.float32)
            for name in self.attributes
        )
        return np.hstack([np.empty((len(columns["x"]), 0), np.float32), *values])

    def voxels(self, scene: Scene, cloud: Cloud) -> Voxels:
        attributes = self.values(scene, cloud.properties)
        labels, classes = np.full(len(cloud.points), UNLABELLED, np.int16), 0
        if self.table:
            labels = scene.labels_of(cloud, self.table)
            classes = len(self.table.classes)
        return voxelize(cloud.points, attributes, labels, self.voxel_size, classes, scene.source)

    def views(self, scene: Scene, voxels: Voxels, device: torch.device) -> Views:
        if not (scene.photos and len(voxels)):
            return Views.none(len(voxels))
        masks = {lens: _changing_pixels(paths) for lens, paths in compared(scene.photos).items()}
        cameras = [photo.camera(scene.pose, voxels.origin, masks.get(photo.lens)) for photo in scene.photos]
        points = torch.tensor(voxels.points, device=device)
        found = map_views(points, cameras, voxel_size=self.voxel_size, max_range=self.max_range)
        return Views(
            found.indptr.to(torch.int32 if found.num_views < 2**31 else torch.int64).cpu().numpy(),
            found.image.int().cpu().numpy(),
            found.pixel.int().cpu().numpy(),
            found.features.clamp(max=torch.finfo(torch.float16).max).half().cpu().numpy(),
        )


def compared(photos: Sequence[Photo]) -> dict[Lens, tuple[Path, ...]]:
    """For each wide lens with enough images, some that show which of its pixels are only its rim or mount."""
    by_lens: dict[Lens, list[Path]] = {}
    for photo in photos:
        if photo.lens.model != "pinhole" and not photo.view:  # A user's camera has its own mask.
            by_lens.setdefault(photo.lens, []).append(photo.path)
    return {
        lens: tuple(paths[index] for index in np.linspace(0, len(paths) - 1, _IMAGES_COMPARED).astype(int))
        for lens, paths in by_lens.items()
        if len(paths) >= _IMAGES_COMPARED
    }


def _changing_pixels(paths: Sequence[Path]) -> torch.Tensor:
    first, *others = map(read_image, paths)
    return torch.from_numpy(np.logical_or.reduce([(image != first).any(2) for image in others]))
