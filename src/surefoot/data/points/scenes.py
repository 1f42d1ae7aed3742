"""A cloud, and the images that may see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._report import Finding
from surefoot.data.points.labels import LabelTable


class Lens(NamedTuple):
    """
    Attributes:
        values: fx, fy, cx, cy for a "pinhole"; those and xi, k1, k2 for a "fisheye"; none for
            "equirectangular".
        size: The (height, width) that they are for. None leaves it to the image.
    """

    model: str
    values: tuple[float, ...]
    size: tuple[int, int] | None = None


class Photo(NamedTuple):
    """`pose` is 4 x 4, from the camera to the world. `frame` numbers the images of a drive.

    One that was given as `pixels` has no file.
    """

    path: Path
    lens: Lens
    pose: np.ndarray
    frame: int | None = None
    pixels: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Scene:
    """
    Attributes:
        labels: Their file, where they are not in the cloud.
        photos: As listed, all those of its drive; in a dataset, those that were chosen for it.
        pose: From the cloud to the world.
        frame: Its number, if it is one scan of a drive.
    """

    name: str
    cloud: Path
    labels: Path | None = None
    photos: Sequence[Photo] = ()
    pose: np.ndarray = field(default_factory=lambda: np.eye(4))
    frame: int | None = None

    @property
    def files(self) -> list[Path]:
        return [self.cloud, self.labels] if self.labels else [self.cloud]


@dataclass
class Listing:
    """What a layout finds, without opening a cloud or an image."""

    root: Path
    table: LabelTable
    splits: dict[str, tuple[Scene, ...]] = field(default_factory=dict)
    unlabelled: list[Scene] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
