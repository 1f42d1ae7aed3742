"""Clouds with a label a point: reading each with its chosen images, and what `surefoot check` says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median_low

import numpy as np

from surefoot.data._check import IMAGES, Check, Progress, Scanner
from surefoot.data._dataset import Dataset, Sample
from surefoot.data._leaks import Content, find_leaks
from surefoot.data._listing import SPLIT_NAMES
from surefoot.data._points.dataset import (
    ATTRIBUTE_WIDTHS,
    UNLABELLED,
    Cloud,
    Facts,
    LabelTable,
    PointDataset,
    Scene,
    bounds_of,
    cloud_of,
    label_names,
    stored_labels,
)
from surefoot.data._points.photos import PhotoChoice, sized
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
    """

    clouds: dict[str, int]
    unlabelled_clouds: int
    images: dict[str, int]
    class_points: dict[str, tuple[int, ...]]
    median_points: int
    attributes: tuple[str, ...]

    def has_labels(self, split: str) -> bool:
        return any(self.class_points.get(SPLIT_NAMES.get(split.lower(), split), ())[:-1])

    def summary(self) -> str:
        counts, images = split_counts(self.clouds, self.unlabelled_clouds), sum(self.images.values())
        return f"{counts} clouds, typically {self.median_points:,} points; {images:,} images"

    def class_columns(self) -> dict[str, list[str]]:
        return {split: fractions(counts) for split, counts in self.class_points.items()}


def check(
    dataset: Dataset,
    progress: Progress | None = None,
    *,
    only: str | None = None,
    choice: PhotoChoice | None = _USUAL_PHOTOS,
) -> PointDataset:
    """With a `report`, which may hold errors. Every split is read, whichever is the `only` one needed.

    With no `choice`, cameras and images are left alone.
    """
    run, is_listed = Check(dataset, progress), isinstance(dataset, PointDataset)
    if is_listed and not (dataset.report or any(dataset.splits.values())):
        raise_for_errors(dataset._findings, dataset.root)
        raise nothing_labelled("cloud", dataset._source, dataset._findings)
    convert = partial(_scene_of, dataset.classes)
    run.take(("points",), convert, is_own=lambda one: is_listed and isinstance(one, Scene))
    if not isinstance(own := run.dataset, PointDataset):
        values = tuple((label,) for label in range(len(own.classes)))
        own = run.dataset = PointDataset(own, LabelTable(own.classes, values, (UNLABELLED,)))
    scenes = {one: one._with(photos=(), pose=np.eye(4), table=own.table) for one in own._samples()}
    findings = Findings(own._findings)
    if choice:
        own.add_photos(list(scenes.values()), choice.cameras, findings)
    scan = run.scan_clouds(_SCENES, list(scenes.values()))
    findings += scan.failures
    for scene, facts in scan.facts.items():
        scene.facts = facts
    if choice:
        _choose_photos(run, scan.facts, choice, findings)
    order = dict.fromkeys(("train", "val", "test", *own.splits))
    own.splits = {split: own.splits[split] for split in order if own.splits.get(split)}
    own = own._mapped(lambda one: scenes[one] if scenes[one] in scan.facts else None)
    _report(run, own, scan.facts, findings, with_images=choice is not None)
    return own


def _scene_of(classes: Sequence[str], given: Given) -> Scene | None:
    sample = given.fetch()
    if (cloud := _labelled_cloud(sample, classes, needed=given.split != "test")) is None:
        return None
    scene = Scene(given.name, Path(given.name), digest=_digest(cloud), given=given if sample.views else None)
    scene.read, scene.facts = partial(_read_again, given, classes, scene.digest), _facts(scene, cloud)
    return scene


def _labelled_cloud(sample: Sample, classes: Sequence[str], *, needed: bool) -> Cloud | None:
    """None if it has no labels, and none are `needed`."""
    cloud, labels = cloud_of(sample._points), labels_of(sample)
    if labels is None and label_names(cloud.properties):
        labels = stored_labels(cloud, Path(sample.name), None)
    if labels is None and not needed:
        return None
    return cloud._replace(labels=checked_labels(labels, len(cloud.points), "point", classes))


def _digest(cloud: Cloud) -> str:
    return digest_of(cloud.points, cloud.labels, *cloud.attributes().values())


def _read_again(given: Given, classes: Sequence[str], digest: str) -> Cloud:
    cloud = given.read(partial(_labelled_cloud, classes=classes, needed=False))
    if cloud is None or _digest(cloud) != digest:
        raise given.changed()
    return cloud


def _facts(scene: Scene, cloud: Cloud) -> Facts:
    labels = stored_labels(cloud, scene.source, scene.label_file)
    values, counts = np.unique(labels, return_counts=True)
    finite = cloud.points[np.isfinite(cloud.points).all(1)]
    histogram = values[:_MOST_VALUES].tolist(), counts[:_MOST_VALUES].tolist()
    attributes, digests = list(cloud.attributes()), cloud.digests(labels)
    return Facts(len(cloud.points), len(finite), bounds_of(finite), attributes, *histogram, *digests)


_SCENES = Scanner[Scene, Facts]("points.v3", attrgetter("files"), lambda one: _facts(one, one.cloud()), Facts)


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
        attributes=tuple(
            one for one in ATTRIBUTE_WIDTHS if all(one in own.attributes for own in facts.values())
        ),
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
    partly = [scene.name for scene, own in facts.items() if 0 < own.finite < own.points]
    findings.warn_of(partly, root, "points that are not finite are dropped from")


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
