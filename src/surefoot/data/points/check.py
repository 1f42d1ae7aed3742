"""What `surefoot check` says of a dataset of labelled clouds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import numpy as np

from surefoot.data._report import DatasetReport, Finding, first_few, shares
from surefoot.data._splits import SPLIT_NAMES
from surefoot.data.points.clouds import ATTRIBUTE_WIDTHS
from surefoot.data.points.dataset import PointDataset
from surefoot.data.points.labels import LabelTable
from surefoot.data.points.scan import Facts
from surefoot.data.points.scenes import Scene
from surefoot.errors import InputError

_FAR_METRES = 100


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


def check_dataset(
    dataset: PointDataset,
    facts: Mapping[Scene, Facts],
    earlier: Sequence[Finding],
    *,
    unlabelled: int,
    with_images: bool,
    cached: bool,
) -> PointReport:
    findings, splits = list(earlier), dataset.splits
    counts = {scene: _class_points(scene, own, dataset.table, findings) for scene, own in facts.items()}
    nothing = np.zeros(len(dataset.classes) + 1, np.int64)
    totals = {split: sum((counts[scene] for scene in part), nothing) for split, part in splits.items()}
    findings += _odd_clouds(dataset.root, facts)
    if with_images:
        findings += _odd_cameras(dataset.root, facts)
    if "train" in totals and not any(finding.severity == "error" for finding in findings):
        findings += _absent_classes(dataset, totals["train"][:-1])
    return PointReport(
        format=dataset.format,
        root=dataset.root,
        classes=dataset.classes,
        clouds={split: len(part) for split, part in splits.items()},
        unlabelled_clouds=unlabelled,
        images={
            split: len({photo.path for scene in part for photo in scene.photos})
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
        yield Finding("error", dataset.root, "no training point has a label")
    elif absent:
        yield Finding("warning", dataset.root, f"no training point is of {first_few(absent)}")


def _odd_clouds(root: Path, facts: Mapping[Scene, Facts]) -> Iterator[Finding]:
    for scene, own in facts.items():
        if not own.finite:
            yield Finding("warning", scene.cloud, "has no finite points" if own.points else "has no points")
    if partly := [scene.name for scene, own in facts.items() if 0 < own.finite < own.points]:
        yield Finding("warning", root, f"points that are not finite are dropped from {first_few(partly, 3)}")


def _odd_cameras(root: Path, facts: Mapping[Scene, Facts]) -> Iterator[Finding]:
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
