"""A scene's points with their attributes, their stored labels, and which class each of those means."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from surefoot.data._classes import UNLABELLED_NAMES
from surefoot.data._clouds import checked_points, loaded
from surefoot.data._io.clouds import intensity_of, read_point_labels, read_properties
from surefoot.data._io.ply_pcd import Properties
from surefoot.data._report import first_few
from surefoot.errors import InputError

ATTRIBUTE_WIDTHS = {"intensity": 1, "colour": 3}
UNLABELLED = -1
Colour = tuple[int, int, int]

_LABELS = ("semantic", "semanticid", "label", "labels", "class", "classification")
_COLOURS = (("red", "green", "blue"), ("r", "g", "b"))
_COLUMNS = {"intensity": ("intensity",), "colour": _COLOURS[0]}
_BY_WIDTH = {3: (), 4: ("intensity",), 6: ("colour",), 7: ("intensity", "colour")}
_USUAL_VOID = 255


class Cloud(NamedTuple):
    """`(P, 3)` points as precise as they were stored, some perhaps not finite, and all their properties."""

    points: np.ndarray
    properties: Properties
    labels: np.ndarray | None = None  # A user's, which outrank any property.

    def rows(self) -> np.ndarray:
        """As a `Sample` has them: the points, then any intensity as stored, then any colour from 0 to 255."""
        intensity, colour = intensity_of(self.properties), self.attributes().get("colour")
        columns = [self.points, intensity, None if colour is None else 255 * colour]
        return np.column_stack([one for one in columns if one is not None]).astype(self.points.dtype)

    def attributes(self) -> dict[str, np.ndarray]:
        """Those of `ATTRIBUTE_WIDTHS` that it has, as `(P, width)` float32 of the order of 1."""
        found = {}
        if (intensity := intensity_of(self.properties)) is not None:
            found["intensity"] = np.log1p(_tame(intensity))[:, None]
        for names in _COLOURS:
            if all(name in self.properties and self.properties[name].ndim == 1 for name in names):
                colours = _tame(np.column_stack([self.properties[name] for name in names]))
                fraction = self.properties[names[0]].dtype.kind == "f" and colours.max(initial=0) <= 1
                found["colour"] = colours / (
                    1 if fraction else 255 if colours.max(initial=0) < 256 else 65535
                )
        return found


class Facts(NamedTuple):
    """`bounds` are of the finite points, if there are any, and `counts` of each stored label in `values`."""

    points: int
    finite: int
    bounds: list[float]
    attributes: list[str]
    values: list[int]
    counts: list[int]


def read_cloud(path: Path) -> Cloud:
    properties = read_properties(path)
    points = np.column_stack([properties[axis] for axis in "xyz"])
    return Cloud(points.astype(np.result_type(points, np.float32), copy=False), properties)


def cloud_of(source: Any, attributes: Sequence[str] | None = None) -> Cloud:
    """From a user's points. Without `attributes`, their width says which they have."""
    if isinstance(rows := loaded(source), Path):
        cloud = read_cloud(rows)
        if "column4" not in cloud.properties:
            return cloud
        rows = np.column_stack(list(cloud.properties.values()))  # A saved array means what the array does.
    if attributes is None:
        checked_points(rows, tuple(_BY_WIDTH), "x, y, z, perhaps intensity, and perhaps red, green, blue")
        attributes = _BY_WIDTH[rows.shape[1]]
    names = [*"xyz", *(column for attribute in attributes for column in _COLUMNS[attribute])]
    checked_points(rows, (len(names),), ", ".join(names))
    return Cloud(rows[:, :3].astype(np.result_type(rows, np.float32)), dict(zip(names, rows.T, strict=True)))


def bounds_of(points: np.ndarray) -> list[float]:
    """The least x, y and z, then the greatest. Empty without points."""
    return [float(end(column)) for end in (np.min, np.max) for column in points.T] if len(points) else []


def stored_labels(cloud: Cloud, source: Path, label_file: Path | None) -> np.ndarray:
    """Each point's value, as int64."""
    if cloud.labels is not None:
        return cloud.labels
    if label_file is None:
        return _whole_numbers(_label_property(source, cloud.properties), source)
    values = read_point_labels(label_file)
    if len(values) != len(cloud.points):
        problem = f"has {len(values):,} labels, but {source.name} has {len(cloud.points):,} points"
        hint = "They must be in step. One of the two was cropped, cut short or comes from another frame."
        raise InputError(problem, source=label_file, hint=hint)
    return _whole_numbers(values, label_file)


def label_names(properties: Properties) -> list[str]:
    return [name for label in _LABELS for name in (label, f"scalar_{label}") if name in properties]


def _label_property(path: Path, properties: Properties) -> np.ndarray:
    names = label_names(properties)
    if len(names) > 1:
        problem = f"has several properties that could be its labels: {first_few(names)}"
        raise InputError(problem, source=path, hint="Keep one of them, or rename the others.")
    if not names or properties[names[0]].ndim != 1:
        problem = f"has no labels: its points have {first_few(list(properties), 12)}"
        hint = f"Name their property 'label' or 'semantic', or save them as labels/{path.stem}.npy."
        raise InputError(problem, source=path, hint=hint)
    return properties[names[0]]


def _whole_numbers(values: np.ndarray, source: Path) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if len(odd := np.flatnonzero(whole != values)):
        problem = f"the label of point {odd[0]:,} is {values[odd[0]]}, which is not a whole number"
        raise InputError(problem, source=source, position=(int(odd[0]),), hint="Use -1 for no label.")
    return whole


def _tame(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.nan_to_num(values.astype(np.float32), posinf=0).clip(min=0)


@dataclass(frozen=True)
class LabelTable:
    """
    Attributes:
        values: Those of each class. Predictions are written as the first.
        ignored: The values that are neither trained on nor scored. The first marks a point with no place.
        colours: The dataset's own, if it has any.
    """

    classes: tuple[str, ...]
    values: tuple[tuple[int, ...], ...]
    ignored: tuple[int, ...]
    colours: tuple[Colour, ...] | None = None

    def labels(self, stored: np.ndarray, source: Path) -> np.ndarray:
        """The int16 class of each value, or `UNLABELLED`."""
        meanings = dict.fromkeys(self.ignored, UNLABELLED)
        meanings |= {value: label for label, values in enumerate(self.values) for value in values}
        known, labels = np.array(sorted(meanings.items())).T
        places = np.searchsorted(known, stored).clip(max=len(known) - 1)
        if len(unknown := stored[known[places] != stored]):
            raise InputError(
                f"has labels that mean no class: {first_few(np.unique(unknown).tolist())}",
                source=source,
                value=unknown[0].item(),
                hint=f"The classes are {self._described()}; {first_few(self.ignored)} mean no label.",
            )
        return labels.astype(np.int16)[places]

    def to_json(self) -> dict[str, Any]:
        """Without the classes, which every run stores."""
        return {"values": self.values, "ignored": self.ignored, "colours": self.colours}

    @classmethod
    def from_json(cls, classes: Sequence[str], stored: Mapping[str, Any]) -> Self:
        colours = tuple(map(tuple, stored["colours"])) if stored["colours"] else None
        return cls(tuple(classes), tuple(map(tuple, stored["values"])), tuple(stored["ignored"]), colours)

    def _described(self) -> str:
        return first_few(
            [f"{own[0]} {name}" for name, own in zip(self.classes, self.values, strict=True)], 20
        )


def numbered_classes(names: Sequence[str]) -> LabelTable:
    """Values count from 0. -1 means no label, as do "unlabelled" and, unless it is a class, 255."""
    classes = {number: name for number, name in enumerate(names) if name.lower() not in UNLABELLED_NAMES}
    listed = [number for number in range(len(names)) if number not in classes]
    ignored = (*listed, UNLABELLED, *([_USUAL_VOID] if len(names) <= _USUAL_VOID else []))
    return LabelTable(tuple(classes.values()), tuple((number,) for number in classes), ignored)


def published_classes(
    rows: Mapping[str, tuple[tuple[int, ...], Colour]], others: Iterable[int]
) -> LabelTable:
    """`rows` has each class's values and colour. Those of `others` that no class has are ignored."""
    values, colours = zip(*rows.values(), strict=True)
    ignored = tuple(value for value in others if not any(value in own for own in values))
    return LabelTable(tuple(rows), values, ignored, colours)
