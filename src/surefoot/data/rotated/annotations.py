"""What a format's files say, before it is held against the images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._report import Finding
from surefoot.errors import InputError


@dataclass
class Annotations:
    """One image's objects, in parallel lists.

    Attributes:
        places: Where in `path` each object is, such as "line 3".
        normalised: Whether corners are shares of the image's sides, and not pixels.
        stated_size: The (height, width) that the file gives the image.
    """

    path: Path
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
    name: str
    image: Path
    annotations: Annotations


class Listing(NamedTuple):
    """What a layout's `read` gives. Without `classes`, they are those of the objects."""

    splits: dict[str, tuple[Entry, ...]]
    classes: tuple[str, ...] | None
    findings: list[Finding]
