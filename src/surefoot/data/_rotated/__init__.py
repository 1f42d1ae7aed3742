"""Datasets of rotated boxes: holding the objects against their images, and what `surefoot check` says."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from surefoot.data._classes import MAX_CLASSES, class_key
from surefoot.data._dataset import Dataset, as_pixels
from surefoot.data._io.cache import Progress
from surefoot.data._io.images import ImageFacts
from surefoot.data._report import DatasetReport, Finding, Severity, absent_classes, count_columns, first_few
from surefoot.data._rotated.annotations import (
    Annotations,
    Entry,
    Listing,
    corners_of,
    given_objects,
    longest_edges,
    untangle,
    unusable,
)
from surefoot.data._rotated.dataset import NEEDS, NOT_RANDOM, BoxSample, RotatedDataset
from surefoot.data._samples import UserSplit, image_facts, resolved, scan_images, user_splits
from surefoot.errors import InputError

_RARE_FRACTION = 0.05
_MOST_CLASSES_COMPARED = 300
_OBJECTS_NAMED = 10  # for each fault, in each image


@dataclass(frozen=True, kw_only=True)
class RotatedReport(DatasetReport):
    """
    Attributes:
        images: The number of images in each split.
        empty_images: How many of them have no object.
        class_objects: For each split, the number of objects of each class.
        difficult_objects: How many of each split's objects are marked difficult.
        median_size: The (height, width) of a typical training image; (0, 0) if none can be read.
        max_size: The greatest height and the greatest width among the training images.
        most_objects: In one training image.
        object_sides: The 5th, 50th and 95th percentiles of the training objects' longer sides, in pixels.
    """

    images: dict[str, int]
    empty_images: dict[str, int]
    class_objects: dict[str, tuple[int, ...]]
    difficult_objects: dict[str, int]
    median_size: tuple[int, int]
    max_size: tuple[int, int]
    most_objects: int
    object_sides: tuple[float, ...]

    def summary(self) -> str:
        height, width = self.median_size
        counts = ", ".join(f"{count:,} {split}" for split, count in self.images.items())
        objects, difficult = sum(map(sum, self.class_objects.values())), sum(self.difficult_objects.values())
        return f"{counts} images, typically {width}x{height}; {objects:,} objects, {difficult:,} difficult"

    def class_columns(self) -> dict[str, list[str]]:
        return count_columns(self.class_objects)


def check(dataset: Dataset, progress: Progress | None = None, *, only: str | None = None) -> RotatedDataset:
    """Verify every image, and hold its objects against it. Of a user's splits, `only` that one is kept."""
    if isinstance(dataset, RotatedDataset):
        return dataset
    if len(dataset.classes) > MAX_CLASSES:
        raise InputError(f"has more than the limit of {MAX_CLASSES:,} classes", source=dataset._source)
    assembler = _Assembler(dataset.classes)
    if isinstance(dataset, Listing):
        listed = dataset.splits
    else:
        listed = assembler.list_samples(user_splits(dataset, NEEDS, only), dataset.classes, progress)
    entries = list(chain.from_iterable(listed.values()))
    files = (entry.image for entry in entries if isinstance(entry.image, Path))
    scan = scan_images(dataset.root, files, progress=progress)
    facts: dict[Any, ImageFacts] = assembler.in_memory | scan.facts
    splits = {
        split: tuple(assembler.sample(one, facts[one.image]) for one in part if one.image in facts)
        for split, part in listed.items()
    }
    checked = RotatedDataset(splits, dataset.classes)
    checked._adopt(dataset)
    errors = (error for entry in entries for error in entry.annotations.errors)
    checked._findings = (*dict.fromkeys([*dataset._findings, *scan.failures, *errors, *assembler.findings]),)
    spelt_out = isinstance(dataset, Listing) and dataset.spelt_out
    checked.report = _report(checked, cached=scan.cached and not assembler.in_memory, spelt_out=spelt_out)
    return checked


def _report(dataset: RotatedDataset, *, cached: bool, spelt_out: bool) -> RotatedReport:
    splits, counts = dataset.splits, {}
    for split, part in splits.items():
        labels = np.concatenate([np.empty(0, np.int64), *(sample.labels for sample in part)])
        counts[split] = np.bincount(labels, minlength=len(dataset.classes))
    absent = absent_classes(dataset, counts.get("train"), sample="image")
    findings = [*dataset._findings, *absent, *(_misspelt_classes(dataset, counts) if spelt_out else ())]
    training = splits.get("train") or tuple(chain.from_iterable(splits.values()))
    heights, widths = zip(*[sample.size for sample in training] or [(0, 0)], strict=True)
    sides = longest_edges(np.concatenate([np.empty((0, 4, 2)), *(sample.polygons for sample in training)]))
    return RotatedReport(
        format=dataset.format,
        root=dataset.root,
        classes=dataset.classes,
        images={split: len(part) for split, part in splits.items()},
        empty_images={split: sum(not len(one.labels) for one in part) for split, part in splits.items()},
        class_objects={split: tuple(own.tolist()) for split, own in counts.items()},
        difficult_objects={
            split: sum(int(one.difficult.sum()) for one in part) for split, part in splits.items()
        },
        median_size=(median_low(heights), median_low(widths)),
        max_size=(max(heights), max(widths)),
        most_objects=max((len(sample.labels) for sample in training), default=0),
        object_sides=tuple(np.percentile(sides if len(sides) else 0, [5, 50, 95]).round(1).tolist()),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        cached=cached,
    )


def _misspelt_classes(dataset: RotatedDataset, counts: dict[str, np.ndarray]) -> Iterator[Finding]:
    if len(dataset.classes) > _MOST_CLASSES_COMPARED:
        return
    totals = dict(zip(dataset.classes, np.sum(list(counts.values()), axis=0), strict=True))
    for label, (name, count) in enumerate(totals.items()):
        common = [other for other, many in totals.items() if 0 < count <= _RARE_FRACTION * many]
        if nearest := get_close_matches(name, common, n=1, cutoff=0.75):
            image = next(one._image for one in chain(*dataset.splits.values()) if label in one.labels)
            problem = (
                f"has an object of the rare class {name!r}, which may be a misspelling of {nearest[0]!r}"
            )
            yield Finding("warning", image, problem)


class _Assembler:
    def __init__(self, classes: tuple[str, ...]) -> None:
        self.findings: list[Finding] = []
        self.in_memory: dict[Any, ImageFacts] = {}
        self._numbers = {class_key(name): number for number, name in enumerate(classes)}
        self._class_hint = f"The listed classes are {first_few(classes, 20)}."

    def list_samples(
        self, sources: dict[str, UserSplit], classes: tuple[str, ...], progress: Progress | None
    ) -> dict[str, list[Entry]]:
        """A user's samples, as if from label files. Their images are not kept."""
        listed: dict[str, list[Entry]] = {split: [] for split in sources}
        places = [(split, index) for split, source in sources.items() for index in range(len(source))]
        for done, (split, index) in enumerate(places, start=1):
            try:
                listed[split].append(self._entry(sources[split], index, classes))
            except InputError as error:
                self.findings.append(Finding.of(error.source or sources[split].name(index), error))
            if progress:
                progress(done, len(places))
        return listed

    def _entry(self, source: UserSplit, index: int, classes: tuple[str, ...]) -> Entry:
        sample = source.fetch(index)
        objects = boxes, labels, difficult = given_objects(sample, len(classes))
        found = Annotations(sample.name)
        for row, corners in enumerate(corners_of(boxes).reshape(-1, 8).tolist()):
            found.add(f"box {row}", classes[labels[row]], corners, difficult[row])
        image = resolved(sample._image, as_pixels)
        if source.is_fixed and isinstance(image, Path):
            return Entry(sample.name, image, found)
        again = partial(_image_again, source, index, objects)
        self.in_memory[again] = image_facts(image)
        return Entry(sample.name, again, found)

    def sample(self, entry: Entry, facts: ImageFacts) -> BoxSample:
        found, sides = entry.annotations, np.array(facts.size[::-1])
        self.findings += _misfits(entry, facts)
        polygons, crossed = untangle(found.polygons() * (sides if found.normalised else 1))
        labels = np.array([self._numbers.get(class_key(name), -1) for name in found.names], np.int64)
        flat, outside = unusable(polygons, facts.size)

        self._note("error", found, labels < 0, "is of a class that is not listed", self._class_hint)
        self._note("warning", found, flat, "is degenerate (it has no area), so it is left out")
        problem = f"is outside the {sides[0]}x{sides[1]} image, so it is left out"
        self._note("warning", found, outside, problem, "Was the image resized after it was labelled?")
        self._note("warning", found, crossed & ~flat, "has edges that cross, so its corners are put in order")
        kept = (labels >= 0) & ~flat & ~outside
        objects = polygons[kept], labels[kept], np.array(found.difficult, bool)[kept]
        return BoxSample(entry.name, entry.image, facts.size, *objects)

    def _note(
        self, severity: Severity, found: Annotations, which: np.ndarray, fault: str, hint: str | None = None
    ) -> None:
        rows = np.flatnonzero(which)
        problems = [
            f"{found.places[row]}: the {found.names[row]!r} box {fault}" for row in rows[:_OBJECTS_NAMED]
        ]
        if len(rows) > _OBJECTS_NAMED:
            problems[-1] += f"; likewise {len(rows) - _OBJECTS_NAMED:,} more"
        self.findings += [Finding(severity, found.path, problem, hint) for problem in problems]


def _image_again(source: UserSplit, index: int, objects: tuple[np.ndarray, ...]) -> Path | np.ndarray:
    sample = source.fetch(index)
    if not all(map(np.array_equal, given_objects(sample, None), objects)):
        raise InputError("has other boxes or labels than when it was checked", hint=NOT_RANDOM)
    return resolved(sample._image, as_pixels)


def _misfits(entry: Entry, facts: ImageFacts) -> Iterator[Finding]:
    """Signs that the boxes were not drawn on this picture's pixels."""
    found = entry.annotations
    height, width = found.stated_size or facts.size
    if (height, width) != facts.size:
        problem = f"is {facts.size[1]}x{facts.size[0]}, but {Path(found.path).name} says {width}x{height}"
        hint = "Its boxes would not fit. Was it resized, or does it have an EXIF rotation?"
        yield Finding("error", entry.image, problem, hint)
    elif facts.orientation != 1:
        problem = "has an EXIF rotation; its boxes are taken to fit the upright picture"
        hint = "If they were drawn on the picture as stored, remove the EXIF tag."
        yield Finding("warning", entry.image if isinstance(entry.image, Path) else entry.name, problem, hint)
    values = chain.from_iterable(found.corners)
    if not found.normalised and 0 < max(values, default=0) <= 1:
        hint = "This format is in pixels. Multiply by the image's width and height."
        yield Finding("error", found.path, f"{found.places[0]}: no corner is past 1, as if normalised", hint)
