"""What a point model takes besides the points' places: which columns, and on what scale."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from surefoot.data._io.columns import AXES, COLOURS, NORMALS, canonical, unit_colours

SWITCHED = ("intensity", "colour")  # These have settings of their own, and a place in a `Sample`'s points.
RETURNS = ("return_number", "number_of_returns")

_GROUPS = {"colour": COLOURS, "normals": NORMALS}
_SPELLINGS = {"normal": NORMALS, **dict.fromkeys(("color", "colors", "colours", "rgb"), COLOURS), **_GROUPS}
_MOST_DEVIATIONS = 10
_FAR = 1000


def features_of(columns: Iterable[str]) -> tuple[str, ...]:
    """The features that these columns make: intensity, colour and normals first."""
    names = dict.fromkeys(name for name in columns if name not in AXES)
    groups = {group: own for group, own in _GROUPS.items() if set(own) <= names.keys()}
    taken = {*_GROUPS, *(name for own in groups.values() for name in own)}
    first = [*(["intensity"] if "intensity" in names else []), *groups]
    return tuple(dict.fromkeys([*first, *(name for name in names if name not in taken)]))


def feature_names(asked: Iterable[str]) -> tuple[str, ...]:
    """From a user's words, as in `RGB` or `nx, ny, nz`, and in their order, which arrays must follow."""
    columns = [column for name in map(canonical, asked) for column in _SPELLINGS.get(name, [name])]
    return tuple(sorted(features_of(columns), key=lambda name: columns.index(columns_of([name])[0])))


def columns_of(features: Iterable[str]) -> list[str]:
    return [column for name in features for column in _GROUPS.get(name, [name])]


def values_of(columns: dict[str, np.ndarray], feature: str) -> np.ndarray:
    """`(P, width)`, as voxels average them. A column of no known kind is float64, and keeps its NaNs."""
    if feature == "colour" and (colours := unit_colours(columns)) is not None:
        return colours
    with np.errstate(all="ignore"):
        stored = np.column_stack([columns[name] for name in columns_of([feature])])
        values = stored.astype(np.float32, copy=False)
    if feature not in ("intensity", "normals"):
        return np.where(np.isfinite(values), stored.astype(np.float64), np.nan)
    values[~np.isfinite(values)] = 0
    return unit_vectors(values) if feature == "normals" else _compressed(values)


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Zeros stay as they are."""
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return (vectors / lengths.clip(min=1e-12)).astype(vectors.dtype)


def _compressed(intensity: np.ndarray) -> np.ndarray:
    """Reflectance in decibels is negative."""
    return np.sign(intensity) * np.log1p(np.abs(intensity))


@dataclass(frozen=True)
class Features:
    """Those of one model. Each method takes `(N, width)` values: the `values_of` each name, less `offsets`.

    Attributes:
        scales: The mean and the deviation in training of those that are one column. Release 0.1 had none.
        coordinates: Whether x, y and z, from the sensor, follow them into the network.
    """

    names: tuple[str, ...] = ()
    scales: Mapping[str, Sequence[float]] = field(default_factory=dict)
    coordinates: bool = False

    @property
    def offsets(self) -> dict[str, float]:
        """For those that float32 would round away, as it does a time stamp."""
        return {name: mean for name, (mean, _) in self.scales.items() if abs(mean) > _FAR}

    def place(self, name: str) -> slice:
        """Its columns, which are none if it is not taken."""
        if name not in self.names:
            return slice(0)
        start = len(columns_of(self.names[: self.names.index(name)]))
        return slice(start, start + len(columns_of([name])))

    @property
    def scaling(self) -> np.ndarray:
        """`(4, width)` float32: what is subtracted, what then divides, and the least and greatest result."""
        table = np.tile(np.array([[0], [1], [-np.inf], [np.inf]], np.float32), len(columns_of(self.names)))
        table[2, self.place("intensity")] = 0
        for name, (mean, deviation) in self.scales.items():
            own = mean - self.offsets.get(name, 0), deviation, -_MOST_DEVIATIONS, _MOST_DEVIATIONS
            table[:, self.place(name)] = np.array(own)[:, None]
        return table

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """What the network gets. A value that is missing counts as the mean."""
        centre, deviation, low, high = self.scaling
        return np.nan_to_num((values - centre) / deviation).clip(low, high)

    def unlike_training(self, means: np.ndarray) -> list[str]:
        """The names of those whose mean, once `scaled`, is far from what it was."""
        return [name for name in self.scales if abs(means[self.place(name)].item()) > _MOST_DEVIATIONS / 3]

    def for_sample(self, values: np.ndarray) -> np.ndarray:
        """In a `Sample`'s units: as stored, with colour from 0 to 255, and finite."""
        values, intensity = values.astype(np.float64), self.place("intensity")
        for name, (mean, _) in self.scales.items():
            values[:, self.place(name)] = np.nan_to_num(
                values[:, self.place(name)] + self.offsets.get(name, 0), nan=mean
            )
        values[:, intensity] = np.sign(values[:, intensity]) * np.expm1(np.abs(values[:, intensity]))
        values[:, self.place("colour")] *= 255
        return values

    def from_sample(self, values: np.ndarray) -> np.ndarray:
        values, intensity = values.astype(np.float64), self.place("intensity")
        values[:, intensity] = _compressed(values[:, intensity])
        values[:, self.place("colour")] /= 255
        for name, offset in self.offsets.items():
            values[:, self.place(name)] -= offset
        return values
