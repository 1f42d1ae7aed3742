"""LaserMix (Kong et al., 2023) and PolarMix (Xiao et al., 2022), which make one scan out of two."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_FEWEST_BANDS, _MOST_BANDS = 3, 6
_SWAPPED = 0.5
_THIRD = 2 * math.pi / 3
# The median range over the 99th percentile: 0.2 in a street's scan, and 0.5 or more if evenly covered.
_MOST_MEDIAN_RANGE = 0.4


class Rows(NamedTuple):
    """`(N, 3)` float64 points, with their `(N, width)` attributes and `(N,)` labels."""

    points: np.ndarray
    attributes: np.ndarray
    labels: np.ndarray

    def where(self, mask: np.ndarray) -> "Rows":
        rows = np.flatnonzero(mask)
        return Rows(*(one.take(rows, axis=0) for one in self))


@dataclass(frozen=True)
class Mixing:
    """Points count from their sensor.

    Attributes:
        laser: The fraction of samples that get LaserMix, and `polar` of others that get PolarMix.
        pitch: The angles of the lowest and the highest beam, in degrees.
        pasted: The labels that PolarMix pastes.
        normals: The attributes that rotate with their points.
    """

    laser: float
    polar: float
    pitch: Sequence[float]
    pasted: Sequence[int]
    normals: slice

    def __call__(self, own: Rows, draw_other: Callable[[], Rows], rng: np.random.Generator) -> Rows:
        if (choice := rng.random()) < self.laser:
            return laser_mix(own, draw_other(), int(rng.integers(_FEWEST_BANDS, _MOST_BANDS + 1)), self.pitch)
        if choice >= self.laser + self.polar:
            return own
        other = draw_other()
        side = rng.random() * math.pi if rng.random() < _SWAPPED else None
        angles = (rng.random(2) + np.arange(2)) * _THIRD
        return polar_mix(own, other, side, angles.tolist(), self.pasted, self.normals)


def laser_mix(own: Rows, other: Rows, bands: int, pitch: Sequence[float]) -> Rows:
    """Every second band of pitch, from the top, is the other's. The outer two have no outer edge."""
    slopes = np.tan(np.radians(np.linspace(pitch[0], pitch[1], bands + 1)[1:-1]))

    def is_odd(points: np.ndarray) -> np.ndarray:
        x, y, z = points.T
        rise = z / np.sqrt(x * x + y * y).clip(min=1e-30)
        return np.logical_xor.reduce([rise <= slope for slope in slopes])

    return _joined(own.where(~is_odd(own.points)), other.where(is_odd(other.points)))


def polar_mix(
    own: Rows, other: Rows, side: float | None, angles: Sequence[float], pasted: Sequence[int], normals: slice
) -> Rows:
    """The half that lies clockwise of the azimuth `pi - side` is the other's.

    The other's points of the `pasted` labels are then added as they lie, and rotated by each of `angles`.
    """
    parts, objects = [own], other.where(np.isin(other.labels, pasted))
    if side is not None:
        inward = np.array([math.sin(side), math.cos(side), 0])
        parts = [own.where(own.points @ inward <= 0), other.where(other.points @ inward > 0)]
    return _joined(*parts, objects, *(_rotated(objects, angle, normals) for angle in angles))


def _rotated(rows: Rows, angle: float, normals: slice) -> Rows:
    cos, sin, attributes = math.cos(angle), math.sin(angle), rows.attributes.copy()
    matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    if normals.stop:
        attributes[:, normals] = attributes[:, normals] @ matrix
    return Rows(rows.points @ matrix, attributes, rows.labels)


def _joined(*parts: Rows) -> Rows:
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def is_single_scan(points: np.ndarray) -> bool:
    """Whether they thin out away from the origin, as those of a sensor there do."""
    middle, far = np.percentile(np.hypot(points[:, 0], points[:, 1]), (50, 99))
    return bool(middle < _MOST_MEDIAN_RANGE * far)


def pitch_range(points: np.ndarray) -> tuple[float, float]:
    """In degrees, without stray points."""
    pitch = np.degrees(np.arctan2(points[:, 2], np.hypot(points[:, 0], points[:, 1])))
    low, high = np.percentile(pitch, (0.5, 99.5))
    return float(math.floor(low)), float(math.floor(high) + 1)
