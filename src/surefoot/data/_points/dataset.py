"""Scenes, which are clouds with the images that see them, what their labels mean, and datasets of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from surefoot.data._classes import UNLABELLED_NAMES
from surefoot.data._dataset import CloudDataset, Dataset, LazySplit, Sample
from surefoot.data._io.clouds import intensity_of, read_point_labels, read_properties
from surefoot.data._io.images import Colour
from surefoot.data._io.ply_pcd import Properties
from surefoot.data._points.photos import Photo, given_photos, photos_in_memory
from surefoot.data._report import Findings, first_few
from surefoot.data._samples import (
    Given,
    as_sample,
    checked_labels,
    checked_points,
    digest_of,
    naming,
    require_rows,
    resolved,
)
from surefoot.errors import InputError

ATTRIBUTE_WIDTHS = {"intensity": 1, "colour": 3}
UNLABELLED = -1

_LABELS = ("semantic", "semanticid", "label", "labels", "class", "classification")
_COLOURS = (("red", "green", "blue"), ("r", "g", "b"))
_COLUMNS = {"intensity": ("intensity",), "colour": _COLOURS[0]}
_BY_WIDTH = {3: (), 4: ("intensity",), 6: ("colour",), 7: ("intensity", "colour")}
_USUAL_VOID = 255
_IN_MEMORY = "the cloud"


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
                top, is_float = colours.max(initial=0), self.properties[names[0]].dtype.kind == "f"
                found["colour"] = colours / (1 if is_float and top <= 1 else 255 if top < 256 else 65535)
        return found

    def digests(self, labels: np.ndarray) -> tuple[str, str]:
        """Of its points with their attributes, and of its `stored_labels`."""
        return digest_of(self.points, *self.attributes().values()), digest_of(labels.astype(np.int32))

    def weights(self, name: str, source: Path) -> np.ndarray:
        """`(P,)` float64: the property by which its points count in the scores."""
        values = self.properties.get(name.lower(), self.properties.get(f"scalar_{name.lower()}"))
        if values is None or values.ndim != 1:
            problem = (
                f"has no {name} to weigh its points by: they have {first_few(list(self.properties), 12)}"
            )
            hint = "Name one of those, or set score_weights=none."
            raise InputError(problem, source=source, argument="score_weights", hint=hint)
        is_sound = np.isfinite(values) & (values >= 0)
        if len(odd := np.flatnonzero(~is_sound & np.isfinite(self.points).all(1))):
            problem = f"the {name} of point {odd[0]:,} is {values[odd[0]]}, which cannot be a weight"
            hint = "Weights are finite and not negative. Mend the file, or set score_weights=none."
            raise InputError(problem, source=source, position=(int(odd[0]),), hint=hint)
        return np.where(is_sound, values, 0).astype(np.float64)


class Facts(NamedTuple):
    """`bounds` are of the finite points, if there are any, and `counts` of each stored label in `values`."""

    points: int
    finite: int
    bounds: list[float]
    attributes: list[str]
    values: list[int]
    counts: list[int]
    points_digest: str
    labels_digest: str


def read_cloud(path: Path) -> Cloud:
    properties = read_properties(path)
    points = np.column_stack([properties[axis] for axis in "xyz"])
    return Cloud(points.astype(np.result_type(points, np.float32), copy=False), properties)


def cloud_of(source: Any, attributes: Sequence[str] | None = None) -> Cloud:
    """From a user's points. Without `attributes`, their width says which they have."""
    if isinstance(rows := resolved(source), Path):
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
            problem = f"has labels that mean no class: {first_few(np.unique(unknown).tolist())}"
            classes = [f"{own[0]} {name}" for name, own in zip(self.classes, self.values, strict=True)]
            hint = f"The classes are {first_few(classes, 20)}; {first_few(self.ignored)} mean no label."
            raise InputError(problem, source=source, value=unknown[0].item(), hint=hint)
        return labels.astype(np.int16)[places]

    def to_json(self) -> dict[str, Any]:
        """Without the classes, which every run stores."""
        return {"values": self.values, "ignored": self.ignored, "colours": self.colours}

    @classmethod
    def from_json(cls, classes: Sequence[str], stored: Mapping[str, Any]) -> Self:
        colours = tuple(map(tuple, stored["colours"])) if stored["colours"] else None
        return cls(tuple(classes), tuple(map(tuple, stored["values"])), tuple(stored["ignored"]), colours)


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


@dataclass(eq=False, repr=False)
class Scene(Sample):
    """
    Attributes:
        source: What messages call it. Unless it has `read`, this is the file of its points.
        label_file: Where its labels are, if not in the cloud.
        photos: As listed, all those of its drive; in a checked dataset, those that were chosen for it.
        pose: From the cloud to the world.
        frame: Its number, if it is one scan of a drive.
        table: What its stored labels mean. Without one, it has no `labels`.
        read: For a user's sample, gives its cloud, of which `digest` is.
        given: That sample, if it has views.
    """

    name: str
    source: Path
    label_file: Path | None = None
    photos: Sequence[Photo] = ()
    pose: np.ndarray = field(default_factory=partial(np.eye, 4))
    frame: int | None = None
    table: LabelTable | None = None
    read: Callable[[], Cloud] | None = None
    digest: str = ""
    given: Given | None = None
    facts: Facts | None = None

    @property
    def points(self) -> np.ndarray:
        """`(P, 3)`, then intensity and colour where it has them. Some points may not be finite."""
        return self.cloud().rows()

    @property  # type: ignore[misc]
    def labels(self) -> np.ndarray | None:
        return self.labels_of(self.cloud(), self.table).astype(np.int64) if self.table else None

    @property
    def views(self) -> Sequence[tuple[Any, np.ndarray]]:  # type: ignore[override]
        return LazySplit(self._view, self.photos)

    @property
    def files(self) -> list[Path]:
        return [self.source, self.label_file] if self.label_file else [self.source]

    def cloud(self) -> Cloud:
        return self.read() if self.read else read_cloud(self.source)

    def labels_of(self, cloud: Cloud, table: LabelTable) -> np.ndarray:
        """`(P,)` int16."""
        return table.labels(stored_labels(cloud, self.source, self.label_file), self.files[-1])

    def _view(self, photo: Photo) -> tuple[Any, np.ndarray]:
        return photo.camera(self.pose, np.zeros(3)), photo.read()


class PointDataset(CloudDataset):
    """Its splits are tuples of scenes. A format may register a subclass, made from a root, as its `read`."""

    task = "points"
    root: Path

    def __init__(self, listed: Dataset, table: LabelTable) -> None:
        super().__init__(listed.splits, table.classes)
        self._adopt(listed)
        self.table = table

    def add_photos(self, scenes: Sequence[Scene], cameras: Sequence[int] | None, findings: Findings) -> None:
        """Give each scene every image that may see it, from those `cameras`."""
        if cameras:
            hint = "Leave it out: every view of a sample is used."
            raise InputError("this dataset has no numbered cameras", argument="cameras", hint=hint)
        for scene in scenes:
            if scene.given:
                with findings.catching(scene.source):
                    scene.photos = given_photos(scene.given)

    @staticmethod
    def result_file(folder: Path, scene: Scene) -> tuple[Path, type[np.integer]]:
        """Where a scene's predicted labels go, and their type."""
        return folder / "predictions" / f"{scene.name}.npy", np.int16

    def _conform(self, sample: Any, source: str) -> Sample:
        with naming(source):
            made = as_sample(sample, ("points", "labels"))
            points = cloud_of(rows := made.points).points
            require_rows(rows, "point", {"it must be finite": np.isfinite(rows)})
            labels = checked_labels(made.labels, len(points), "point", self.classes)
        return Sample(points=rows, labels=labels, views=made.views, name=made.name)


def scene_in_memory(sample: Any, views: Sequence[Any], attributes: Sequence[str]) -> tuple[Scene, Cloud]:
    """To predict on. Unless it is a `Sample`, its columns are x, y, z and the `attributes` of the model."""
    with naming("predict"):
        if isinstance(sample, Scene) and not views:
            return sample, sample.cloud()
        if isinstance(sample, Sample):
            cloud, views = cloud_of(sample._given()["points"]), views or sample.views
        else:
            cloud = cloud_of(sample, attributes)
        return Scene(_IN_MEMORY, Path(_IN_MEMORY), photos=photos_in_memory(views)), cloud
