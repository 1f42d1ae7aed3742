"""Clouds with a label a point: reading each with its chosen images, and what `surefoot check` says."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median_low

import numpy as np

from surefoot.data._check import IMAGES, Check, Progress, Scanner
from surefoot.data._classes import CLASS_LIST, require_few_classes
from surefoot.data._cloud_checks import moments, noted, passed_over
from surefoot.data._dataset import Dataset, Sample
from surefoot.data._io.columns import COLOURS, column_names
from surefoot.data._io.las import crs_unit
from surefoot.data._leaks import Content, find_leaks
from surefoot.data._listing import SPLIT_NAMES
from surefoot.data._points.dataset import (
    Cloud,
    Facts,
    PointDataset,
    Scene,
    bounds_of,
    cloud_of,
    is_las,
    label_names,
    label_property,
    moments_of,
)
from surefoot.data._points.features import SWITCHED, features_of, values_of
from surefoot.data._points.labels import UNLABELLED, LabelTable
from surefoot.data._points.photos import PhotoChoice, sized
from surefoot.data._points.survey import label_problem, note_units, some_rows, survey
from surefoot.data._report import (
    DatasetReport,
    Finding,
    Findings,
    first_few,
    fractions,
    nothing_labelled,
    raise_for_errors,
    split_counts,
)
from surefoot.data._samples import Given, checked_labels, digest_of, labels_of
from surefoot.errors import InputError

_FAR_METRES = 100
_MOST_VALUES = 2**14  # More than there can be classes, so a wrong one is always among them.
_SIGNED_COLOURS = (
    "has negative colours, which count as 0: they may be normals, or have been centred",
    "Store colours from 0 to 1, 255 or 65,535, or say what the columns are with columns=.",
)
_USUAL_PHOTOS = PhotoChoice()


@dataclass(frozen=True, kw_only=True)
class PointReport(DatasetReport):
    """
    Attributes:
        clouds: The number in each split.
        unlabelled_clouds: Those in no labelled split, which are not read.
        images: How many each split uses.
        class_points: For each split, the points of each class, and last those with no label.
        attributes: Those of intensity and colour that every cloud has.
        features: All that every cloud has, and so a model could take.
        constant: Those of them that have one value throughout, as LAS's unused fields do.
        values: The numbers that stand for each class in the files.
    """

    clouds: dict[str, int]
    unlabelled_clouds: int
    images: dict[str, int]
    class_points: dict[str, tuple[int, ...]]
    median_points: int
    attributes: tuple[str, ...]
    features: tuple[str, ...]
    constant: tuple[str, ...]
    values: list[list[int]]

    def has_labels(self, split: str) -> bool:
        return any(self.class_points.get(SPLIT_NAMES.get(split.lower(), split), ())[:-1])

    def summary(self) -> str:
        counts, images = split_counts(self.clouds, self.unlabelled_clouds), sum(self.images.values())
        varying = [name for name in self.features if name not in self.constant]
        features = f"; with {', '.join(varying)}" * bool(varying)
        return f"{counts} clouds, typically {self.median_points:,} points; {images:,} images{features}"

    def class_columns(self) -> dict[str, list[str]]:
        columns = {split: fractions(counts) for split, counts in self.class_points.items()}
        if all(own == [label] for label, own in enumerate(self.values)):
            return columns
        return {"in the files": [*(first_few(own, 3) for own in self.values), ""], **columns}


def check(
    dataset: Dataset,
    progress: Progress | None = None,
    *,
    only: str | None = None,
    choice: PhotoChoice | None = _USUAL_PHOTOS,
    columns: Sequence[str] | None = None,
    guess: bool = True,
) -> PointDataset:
    """With a `report`, which may hold errors. Every split is read, whichever is the `only` one needed.

    With no `choice`, cameras and images are left alone. With no `columns`, a format may `guess` them.
    """
    run, is_listed = Check(dataset, progress), isinstance(dataset, PointDataset)
    if is_listed and not (dataset.report or any(dataset.splits.values())):
        raise_for_errors(dataset._findings, dataset.root)
        raise nothing_labelled("cloud", dataset._source, dataset._findings)
    columns = column_names(columns) if columns else getattr(dataset, "columns", None)
    convert = partial(_scene_of, dataset.classes, columns)
    run.take(("points",), convert, is_own=lambda one: is_listed and isinstance(one, Scene))
    if not isinstance(own := run.dataset, PointDataset):
        values = tuple((label,) for label in range(len(own.classes)))
        own = run.dataset = PointDataset(own, LabelTable(own.classes, values, (UNLABELLED,)))
    findings = Findings(own._findings)
    own.columns = columns or (own.guess_columns(findings) if guess else None)
    scenes = {one: one._with(photos=(), pose=np.eye(4), columns=own.columns) for one in own._samples()}
    if choice:
        own.add_photos(list(scenes.values()), choice.cameras, findings)
    scan = run.scan_clouds(_SCENES, list(scenes.values()))
    findings += scan.failures
    _settle_classes(own, list(scan.facts.values()), findings)
    for scene, facts in scan.facts.items():
        scene.facts, scene.table = facts, own.table
    if choice:
        _choose_photos(run, scan.facts, choice, findings)
    order = dict.fromkeys(("train", "val", "test", *own.splits))
    own.splits = {split: own.splits[split] for split in order if own.splits.get(split)}
    own = own._mapped(lambda one: scenes[one] if scenes[one] in scan.facts else None)
    _report(run, own, scan.facts, findings, with_images=choice is not None)
    return own


def _scene_of(classes: Sequence[str], columns: Sequence[str] | None, given: Given) -> Scene | None:
    sample = given.fetch()
    if (cloud := _labelled_cloud(sample, classes, columns, needed=given.split != "test")) is None:
        return None
    scene = Scene(given.name, Path(given.name), digest=_digest(cloud), given=given if sample.views else None)
    scene.read, scene.facts = partial(_read_again, given, classes, scene.digest), _facts(scene, cloud)
    return scene


def _labelled_cloud(
    sample: Sample, classes: Sequence[str], columns: Sequence[str] | None, *, needed: bool
) -> Cloud | None:
    """None if it has no labels, and none are `needed`."""
    cloud, labels = cloud_of(sample._points, columns), labels_of(sample)
    if labels is None and label_names(cloud.properties):
        labels = label_property(Path(sample.name), cloud.properties)
    if labels is None and not needed:
        return None
    return cloud._replace(labels=checked_labels(labels, len(cloud.points), "point", classes))


def _digest(cloud: Cloud) -> str:
    return digest_of(cloud.labels, *cloud.properties.values())


def _read_again(given: Given, classes: Sequence[str], digest: str, columns: Sequence[str] | None) -> Cloud:
    cloud = given.read(partial(_labelled_cloud, classes=classes, columns=columns, needed=False))
    if cloud is None or _digest(cloud) != digest:
        raise given.changed()
    return cloud


def _facts(scene: Scene, cloud: Cloud) -> Facts:
    labels, is_finite = scene.stored_labels(cloud), np.isfinite(cloud.points).all(1)
    values, counts = np.unique(labels, return_counts=True)
    finite, rows = cloud.points[is_finite], np.flatnonzero(is_finite)
    some = {name: column[rows[some_rows(len(rows))]] for name, column in cloud.properties.items()}
    # A second classification may be a feature, but not the one that is to be learnt.
    answers = [name for name in label_names(some) if np.array_equal(cloud.properties[name], labels)]
    is_signed = "colour" in features_of(some) and any((some[name] < 0).any() for name in COLOURS)
    return Facts(
        len(cloud.points),
        len(finite),
        bounds_of(finite),
        {name: moments(values_of(some, name)) for name in features_of(some) if name not in answers},
        values[:_MOST_VALUES].tolist(),
        counts[:_MOST_VALUES].tolist(),
        survey(finite, labels[is_finite]),
        crs_unit(scene.source) if not scene.read and is_las(scene) else None,
        (*cloud.notes, *[_SIGNED_COLOURS] * is_signed),
        *cloud.digests(labels),
    )


class _SceneScanner(Scanner[Scene, Facts]):
    def key(self, sample: Scene) -> str:
        return f"{super().key(sample)}\n{sample.reading}"


_SCENES = _SceneScanner("points.v7", attrgetter("files"), lambda one: _facts(one, one.cloud()), Facts)


def _settle_classes(dataset: PointDataset, facts: Sequence[Facts], findings: Findings) -> None:
    """Find the table, if it depends on the labels, and say if those seem to be something else."""
    values = sorted({value for own in facts for value in own.values})
    if dataset.find_table:
        dataset.table = dataset.find_table(values)
        dataset.classes = dataset.table.classes
        if dataset.table.note:
            findings.warn(dataset._source, *dataset.table.note)
    nameless = [name for name in dataset.classes if dataset.find_table and name.startswith("class ")]
    known = len(dataset.table.meanings) if not nameless else 0
    if problem := label_problem([own.values for own in facts], [own.survey for own in facts], known):
        findings.warn(dataset._source, *problem)
    require_few_classes(dataset.classes, dataset._source)
    hint = f"Give each number a line in {CLASS_LIST}, as in '2 ground' or '0 unlabelled'."
    findings.warn_of(nameless, dataset._source, "some classes have no names:", hint)


def _choose_photos(run: Check, facts: Mapping[Scene, Facts], choice: PhotoChoice, findings: Findings) -> None:
    """Leave each scene just its chosen photos, sound and of known size."""
    chosen = {scene: choice.of(scene.photos, scene.frame, own.bounds) for scene, own in facts.items()}
    scan = run.scan(IMAGES, (photo.path for own in chosen.values() for photo in own if photo.has_file))
    findings += scan.failures
    for scene, photos in chosen.items():
        scene.photos = sound = []
        for photo in photos:
            try:
                if photo.path in scan.facts or not photo.has_file:
                    sound.append(sized(photo, scan.facts.get(photo.path)))
            except InputError as error:
                findings.append(Finding.of(photo.path, error))


def _report(
    run: Check, dataset: PointDataset, facts: Mapping[Scene, Facts], findings: Findings, *, with_images: bool
) -> None:
    counts = {scene: np.zeros(len(dataset.classes) + 1, np.int64) for scene in facts}
    digests = {}
    for scene, own in facts.items():
        with findings.catching(source := scene.files[-1]):
            meanings = dataset.table.labels(np.array(own.values, np.int64), source)
            np.add.at(counts[scene], meanings, own.counts)
            digests[scene] = digest_of(own.labels_digest.encode(), meanings)
    nothing = np.zeros(len(dataset.classes) + 1, np.int64)
    totals = dataset._per_split(lambda part: tuple(sum(map(counts.__getitem__, part), nothing).tolist()))
    contents = dataset._per_split(
        lambda part: [Content(one.source, facts[one].points_digest) for one in part if facts[one].finite]
    )
    findings += find_leaks(run, contents, "cloud")
    _note_odd_clouds(dataset._source, facts, findings)
    _note_odd_columns(dataset, facts, findings)
    note_units({one.name: (own.survey, own.unit) for one, own in facts.items()}, dataset._source, findings)
    having = Counter(name for own in facts.values() for name in own.features)
    features = tuple(name for name, count in having.items() if count == len(facts))
    if with_images:
        _note_odd_cameras(dataset._source, facts, findings)
    if "train" in totals and not any(finding.severity == "error" for finding in findings):
        findings += _absent_classes(dataset, totals["train"][:-1])
    run.report(
        dataset,
        PointReport,
        findings,
        dataset._per_split(lambda part: [(one.name, digests[one]) for one in part if one in digests]),
        clouds=dataset._per_split(len),
        unlabelled_clouds=len(dataset._unlabelled),
        images=dataset._per_split(_count_images),
        class_points=totals,
        median_points=median_low([own.points for own in facts.values()] or [0]),
        attributes=tuple(name for name in SWITCHED if name in features),
        features=features,
        constant=tuple(name for name in features if not moments_of(list(facts.values()), name)[1]),
        values=list(map(list, dataset.table.values)),
    )


def _count_images(scenes: Sequence[Scene]) -> int:
    return len({(photo.path, photo.digest) for scene in scenes for photo in scene.photos})


def _absent_classes(dataset: PointDataset, counts: Sequence[int]) -> Iterator[Finding]:
    absent = [name for name, count in zip(dataset.classes, counts, strict=True) if not count]
    if len(absent) == len(counts):
        yield Finding("error", dataset._source, "no training point has a label")
    elif absent:
        yield Finding("warning", dataset._source, f"no training point is of {first_few(absent)}")


def _note_odd_clouds(root: Path | str, facts: Mapping[Scene, Facts], findings: Findings) -> None:
    for scene, own in facts.items():
        if not own.finite:
            findings.warn(scene.source, "has no finite points" if own.points else "has no points")
    bare = [scene.name for scene, own in facts.items() if is_las(scene) and own.values in ([0], [1])]
    findings.warn_of(bare, root, "every point has the same code, 0 or 1, as if never classified, in")
    partly = [scene.name for scene, own in facts.items() if 0 < own.finite < own.points]
    findings.warn_of(partly, root, "points that are not finite are dropped from")


def _note_odd_columns(dataset: PointDataset, facts: Mapping[Scene, Facts], findings: Findings) -> None:
    findings += noted((scene.source, own.notes) for scene, own in facts.items())
    findings += passed_over(scene.source for scene in facts if not scene.read)
    for name in (*SWITCHED, *dataset.also_takes):
        if len(bare := [scene.name for scene, own in facts.items() if name not in own.features]) < len(facts):
            findings.warn_of(bare, dataset._source, f"no model can take {name}, which some clouds lack:")


def _note_odd_cameras(root: Path | str, facts: Mapping[Scene, Facts], findings: Findings) -> None:
    if len(bare := [scene.name for scene in facts if not scene.photos]) < len(facts):
        hint = "They are trained on all the same, by their points alone."
        findings.warn_of(bare, root, "clouds have no image:", hint)
    far = [one.name for one, own in facts.items() if one.photos and _gap(one, own) > _FAR_METRES]
    hint = "Poses go from the camera to the cloud's frame, in metres."
    findings.warn_of(far, root, f"every camera is more than {_FAR_METRES} m from", hint)


def _gap(scene: Scene, facts: Facts) -> float:
    places = (np.linalg.inv(scene.pose) @ np.array([photo.pose[:, 3] for photo in scene.photos]).T)[:3].T
    return float(np.linalg.norm(places - places.clip(facts.bounds[:3], facts.bounds[3:]), axis=1).min())
