"""What label files or a user's samples say, before it is held against the images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot.data._classes import MAX_CLASSES, distinct_classes
from surefoot.data._dataset import Dataset, Sample
from surefoot.data._io.text import MAX_COORDINATE
from surefoot.data._report import Finding
from surefoot.errors import InputError

# Version 1.0 has the first 15, and 1.5 the first 16.
DOTA_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle", "ship"),
    *("tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout", "harbor"),
    *("swimming-pool", "helicopter", "container-crane", "airport", "helipad"),
)
_BOX_FORM = "A box is (centre x, centre y, width, height, angle), in pixels and radians."
_LEAST_THICKNESS = 0.01  # pixels
_ORDERS = np.array([[0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3]])


@dataclass
class Annotations:
    """One image's objects, in parallel lists.

    Attributes:
        places: Where in `path` each object is, such as "line 3".
        normalised: Whether corners are fractions of the image's sides, and not pixels.
        stated_size: The (height, width) that the file gives the image.
    """

    path: Path | str
    normalised: bool = False
    stated_size: tuple[int, int] | None = None
    places: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    corners: list[Sequence[float]] = field(default_factory=list)
    difficult: list[bool] = field(default_factory=list)
    errors: list[Finding] = field(default_factory=list)

    def add(self, place: str, name: str, corners: Sequence[float], difficult: bool = False) -> None:
        self.places.append(place)
        self.names.append(name)
        self.corners.append(corners)
        self.difficult.append(difficult)

    def fail(self, error: InputError) -> None:
        self.errors.append(Finding.of(self.path, error))

    def polygons(self) -> np.ndarray:
        return np.array(self.corners, np.float64).reshape(-1, 4, 2)


class Entry(NamedTuple):
    """`image` is a path, or a function that fetches a user's image."""

    name: str
    image: Any
    annotations: Annotations


class Listing(Dataset):
    """What a built-in format's `read` gives. Without `classes`, they are those of the objects.

    Args:
        spelt_out: Whether each object has its class's name, so that a slip of the finger makes a new class.
    """

    def __init__(
        self,
        splits: Mapping[str, Sequence[Entry]],
        classes: Sequence[str] | None,
        findings: Iterable[Finding],
        *,
        spelt_out: bool = False,
    ) -> None:
        names = (name for part in splits.values() for entry in part for name in entry.annotations.names)
        super().__init__(splits, classes or classes_among(names))
        self._findings, self.spelt_out = tuple(findings), spelt_out


def given_objects(sample: Sample, classes: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Checked copies of a user's float64 boxes, int64 labels and bool `difficult`."""
    boxes = sample.boxes if sample.boxes.size else np.empty((0, 5))
    if boxes.shape[1:] != (5,) or boxes.dtype.kind not in "iuf":
        problem = f"the boxes are {boxes.dtype} of shape {boxes.shape}, but must be numbers of shape (N, 5)"
        raise InputError(problem, allowed="(N, 5)", hint=_BOX_FORM)
    boxes, labels = boxes.astype(np.float64), sample.labels
    difficult = np.zeros(len(boxes), bool) if sample.difficult is None else sample.difficult
    for name, values, kinds in (("labels", labels, "iuf"), ("difficult", difficult, "biuf")):
        if values.shape != (len(boxes),) or values.dtype.kind not in kinds:
            allowed = f"a number for each of the {len(boxes)} boxes"
            problem = f"{name} is {values.dtype} of shape {values.shape}, but must be {allowed}"
            raise InputError(problem, allowed=allowed)
    for bad, fault in (
        (
            ~(np.abs(boxes) <= MAX_COORDINATE).all(1),
            f"is not finite and within {MAX_COORDINATE:,.0f} of zero",
        ),
        ((boxes[:, 2:4] < 0).any(1), "has a negative side"),
    ):
        if bad.any():
            row = int(bad.argmax())
            raise InputError(f"box {row}, {boxes[row].tolist()}, {fault}", position=(row,), hint=_BOX_FORM)
    count = classes or MAX_CLASSES
    if (bad := ~((labels >= 0) & (labels < count) & (labels == np.floor(labels)))).any():
        row, allowed = int(bad.argmax()), f"0..{count - 1}"
        problem = f"box {row} has the label {labels[row]}, which is not one of {allowed}"
        hint = "Labels count from 0, with no class for the background. Is a class missing from the list?"
        raise InputError(problem, value=labels[row].item(), position=(row,), allowed=allowed, hint=hint)
    return boxes, labels.astype(np.int64), difficult.astype(bool)


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """As `ops.box_corners`, without torch."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    along, across = np.stack([cos, sin], 1) * boxes[:, 2:3] / 2, np.stack([-sin, cos], 1) * boxes[:, 3:4] / 2
    return boxes[:, None, :2] + np.stack([-along - across, along - across, along + across, across - along], 1)


def classes_among(names: Iterable[str]) -> tuple[str, ...]:
    return distinct_classes(names, DOTA_CLASSES)


def areas(polygons: np.ndarray) -> np.ndarray:
    """Of `(..., 4, 2)` quadrilaterals whose edges do not cross."""
    first, second, third, fourth = np.moveaxis(polygons, -2, 0)
    return np.abs(_cross(third - first, fourth - second)) / 2


def longest_edges(polygons: np.ndarray) -> np.ndarray:
    return np.linalg.norm(_edges(polygons), axis=-1).max(-1)


def unusable(polygons: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Which have no area, and which others are outside an image of this (height, width)."""
    flat = areas(polygons) <= _LEAST_THICKNESS * longest_edges(polygons)
    return flat, ~flat & ((polygons.max(1) <= 0) | (polygons.min(1) >= size[::-1])).any(1)


def untangle(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Put in order the corners of each polygon that is shaped like a bow tie. Also says which those were."""
    edges = _edges(polygons)
    turns = np.sign(_cross(edges, np.roll(edges, -1, axis=1)))
    crossed = (turns > 0).sum(1) * (turns < 0).sum(1) == 4
    if crossed.any():
        candidates = polygons[crossed][:, _ORDERS]
        polygons = polygons.copy()
        polygons[crossed] = candidates[np.arange(len(candidates)), areas(candidates).argmax(1)]
    return polygons, crossed


def _edges(polygons: np.ndarray) -> np.ndarray:
    return np.roll(polygons, -1, axis=-2) - polygons


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
