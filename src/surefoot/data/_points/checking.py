"""Reading every cloud and every chosen image of a dataset, and what `surefoot check` says of it."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median_low

import numpy as np

from surefoot.data._clouds import Given, checked_labels, digest_of, labels_of
from surefoot.data._dataset import Dataset, Sample
from surefoot.data._io.cache import Progress, Scanner
from surefoot.data._points.clouds import (
    ATTRIBUTE_WIDTHS,
    UNLABELLED,
    Cloud,
    Facts,
    LabelTable,
    bounds_of,
    cloud_of,
    label_names,
    stored_labels,
)
from surefoot.data._points.dataset import PointDataset, Scene
from surefoot.data._points.photos import PhotoChoice, sized
from surefoot.data._report import (
    DatasetReport,
    Finding,
    first_few,
    nothing_labelled,
    raise_for_errors,
    shares,
)
from surefoot.data._samples import scan_images
from surefoot.data._splits import SPLIT_NAMES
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
        counts = [f"{count:,} {split}" for split, count in self.clouds.items()]
        counts += [f"{self.unlabelled_clouds:,} unlabelled"] if self.unlabelled_clouds else []
        images = sum(self.images.values())
        return f"{', '.join(counts)} clouds, typically {self.median_points:,} points; {images:,} images"

    def class_columns(self) -> dict[str, list[str]]:
        return {split: shares(counts) for split, counts in self.class_points.items()}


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
    if is_listed := isinstance(dataset, PointDataset):
        own = copy(dataset)
        if not (dataset.report or any(dataset.splits.values())):
            raise_for_errors(dataset._findings, dataset.root)
            raise nothing_labelled("cloud", dataset._source, dataset._findings)
    else:
        values = tuple((label,) for label in range(len(dataset.classes)))
        own = PointDataset({}, LabelTable(dataset.classes, values, (UNLABELLED,)))
    own._take(
        dataset, lambda one: is_listed and isinstance(one, Scene), partial(_adopt, own.classes), progress
    )
    listed = list(dict.fromkeys(chain.from_iterable(own.splits.values())))
    scenes = [replace(scene, photos=(), pose=np.eye(4), table=own.table) for scene in listed]
    findings = list(own._findings)
    if choice:
        scenes = own.with_photos(scenes, choice.cameras, findings)
    in_files = [scene for scene in scenes if not scene.read]
    scan = Scanner("points-2", lambda scene: scene.files, _read_files, Facts)(
        own.root, in_files, progress=progress
    )
    findings += scan.failures
    own._findings += scan.failures  # These scenes are left out, so another check would not find them.
    facts = {
        scene: found for scene in scenes if (found := scene.facts if scene.read else scan.facts.get(scene))
    }
    cached = scan.cached and len(in_files) == len(scenes)
    if choice:
        cached &= _choose_photos(own.root, facts, choice, findings, progress)
    sound = {one: other for one, other in zip(listed, scenes, strict=True) if other in facts}
    own.splits = {
        split: tuple(filter(None, map(sound.get, own.splits[split])))
        for split in dict.fromkeys(("train", "val", "test", *own.splits))
        if own.splits.get(split)
    }
    own.report = _report(own, facts, findings, with_images=choice is not None, cached=cached)
    return own


def _adopt(classes: Sequence[str], given: Given) -> Scene | None:
    with given.open() as sample:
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
    with given.open() as sample:
        cloud = _labelled_cloud(sample, classes, needed=False)
    if cloud is None or _digest(cloud) != digest:
        raise given.changed()
    return cloud


def _read_files(scene: Scene) -> Facts | list[Finding]:
    try:
        return _facts(scene, scene.cloud())
    except InputError as error:
        return [Finding.of(Path(error.source or scene.source), error)]


def _facts(scene: Scene, cloud: Cloud) -> Facts:
    values, counts = np.unique(stored_labels(cloud, scene.source, scene.label_file), return_counts=True)
    finite = cloud.points[np.isfinite(cloud.points).all(1)]
    histogram = values[:_MOST_VALUES].tolist(), counts[:_MOST_VALUES].tolist()
    return Facts(len(cloud.points), len(finite), bounds_of(finite), list(cloud.attributes()), *histogram)


def _choose_photos(
    root: Path | None,
    facts: Mapping[Scene, Facts],
    choice: PhotoChoice,
    findings: list[Finding],
    progress: Progress | None,
) -> bool:
    """Leave each scene just its chosen photos, sound and of known size. Returns whether none was read."""
    chosen = {scene: choice.of(scene.photos, scene.frame, own.bounds) for scene, own in facts.items()}
    paths = dict.fromkeys(photo.path for own in chosen.values() for photo in own if photo.has_file)
    scan = scan_images(root, paths, progress=progress)
    unfit = {}
    for scene, photos in chosen.items():
        scene.photos = sound = []
        for photo in photos:
            try:
                if photo.path in scan.facts or not photo.has_file:
                    sound.append(sized(photo, scan.facts.get(photo.path)))
            except InputError as error:
                unfit[photo.path] = Finding.of(photo.path, error)
    findings += [*scan.failures, *unfit.values()]
    return scan.cached


def _report(
    dataset: PointDataset,
    facts: Mapping[Scene, Facts],
    findings: list[Finding],
    *,
    with_images: bool,
    cached: bool,
) -> PointReport:
    splits = dataset.splits
    counts = {scene: _class_points(scene, own, dataset.table, findings) for scene, own in facts.items()}
    nothing = np.zeros(len(dataset.classes) + 1, np.int64)
    totals = {split: sum((counts[scene] for scene in part), nothing) for split, part in splits.items()}
    findings += _odd_clouds(dataset._source, facts)
    if with_images:
        findings += _odd_cameras(dataset._source, facts)
    if "train" in totals and not any(finding.severity == "error" for finding in findings):
        findings += _absent_classes(dataset, totals["train"][:-1])
    return PointReport(
        format=dataset.format,
        root=dataset.root,
        classes=dataset.classes,
        clouds={split: len(part) for split, part in splits.items()},
        unlabelled_clouds=len(dataset.unlabelled),
        images={
            split: len({(photo.path, photo.digest) for scene in part for photo in scene.photos})
            for split, part in splits.items()
        },
        class_points={split: tuple(own.tolist()) for split, own in totals.items()},
        median_points=median_low([own.points for own in facts.values()] or [0]),
        attributes=tuple(
            one for one in ATTRIBUTE_WIDTHS if all(one in own.attributes for own in facts.values())
        ),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        cached=cached,
    )


def _class_points(scene: Scene, facts: Facts, table: LabelTable, findings: list[Finding]) -> np.ndarray:
    counts, source = np.zeros(len(table.classes) + 1, np.int64), scene.files[-1]
    try:
        np.add.at(counts, table.labels(np.array(facts.values, np.int64), source), facts.counts)
    except InputError as error:
        findings.append(Finding.of(source, error))
    return counts


def _absent_classes(dataset: PointDataset, counts: np.ndarray) -> Iterator[Finding]:
    absent = [name for name, count in zip(dataset.classes, counts, strict=True) if not count]
    if len(absent) == len(counts):
        yield Finding("error", dataset._source, "no training point has a label")
    elif absent:
        yield Finding("warning", dataset._source, f"no training point is of {first_few(absent)}")


def _odd_clouds(root: Path | str, facts: Mapping[Scene, Facts]) -> Iterator[Finding]:
    for scene, own in facts.items():
        if not own.finite:
            yield Finding("warning", scene.source, "has no finite points" if own.points else "has no points")
    if partly := [scene.name for scene, own in facts.items() if 0 < own.finite < own.points]:
        yield Finding("warning", root, f"points that are not finite are dropped from {first_few(partly, 3)}")


def _odd_cameras(root: Path | str, facts: Mapping[Scene, Facts]) -> Iterator[Finding]:
    bare = [scene.name for scene in facts if not scene.photos]
    if 0 < len(bare) < len(facts):
        hint = "They are trained on all the same, by their points alone."
        yield Finding("warning", root, f"clouds have no image: {first_few(bare, 3)}", hint)
    if far := [one.name for one, own in facts.items() if one.photos and _gap(one, own) > _FAR_METRES]:
        problem = f"every camera is more than {_FAR_METRES} m from {first_few(far, 3)}"
        yield Finding("warning", root, problem, "Poses go from the camera to the cloud's frame, in metres.")


def _gap(scene: Scene, facts: Facts) -> float:
    places = (np.linalg.inv(scene.pose) @ np.array([photo.pose[:, 3] for photo in scene.photos]).T)[:3].T
    return float(np.linalg.norm(places - places.clip(facts.bounds[:3], facts.bounds[3:]), axis=1).min())
