"""Holding a format's annotations against its images, which gives the dataset."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._classes import MAX_CLASSES, class_key
from surefoot.data._io.cache import Progress, Scanner
from surefoot.data._io.images import verify_image
from surefoot.data._report import Finding, Severity, first_few
from surefoot.data.rotated.annotations import Annotations, Entry, Listing
from surefoot.data.rotated.classes import classes_among
from surefoot.data.rotated.dataset import RotatedDataset, Sample
from surefoot.data.rotated.polygons import have_no_area, untangle
from surefoot.errors import InputError

_OBJECTS_NAMED = 10  # for each fault, in each image


class _Facts(NamedTuple):
    height: int
    width: int
    orientation: int


def _verify(image: Path) -> _Facts | list[Finding]:
    try:
        size, orientation = verify_image(image)
    except InputError as error:
        return [Finding.of(image, error)]
    return _Facts(*size, orientation)


_scan_images = Scanner("images.v2", lambda image: (image,), _verify, _Facts)


def assemble(format: str, root: Path, listing: Listing, progress: Progress | None) -> RotatedDataset:
    entries = list(chain.from_iterable(listing.splits.values()))
    scan = _scan_images(root, (entry.image for entry in entries), progress=progress)
    classes = listing.classes or classes_among(name for entry in entries for name in entry.annotations.names)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"has more than the limit of {MAX_CLASSES:,} classes", source=root)
    assembler = _Assembler(classes)
    splits = {
        split: tuple(assembler.sample(one, scan.facts[one.image]) for one in part if one.image in scan.facts)
        for split, part in listing.splits.items()
    }
    errors = (error for entry in entries for error in entry.annotations.errors)
    findings = dict.fromkeys([*listing.findings, *scan.failures, *errors, *assembler.findings])
    return RotatedDataset(format, root, classes, splits, tuple(findings), scan.cached)


class _Assembler:
    def __init__(self, classes: tuple[str, ...]) -> None:
        self.findings: list[Finding] = []
        self._numbers = {class_key(name): number for number, name in enumerate(classes)}
        self._class_hint = f"The listed classes are {first_few(classes, 20)}."

    def sample(self, entry: Entry, facts: _Facts) -> Sample:
        found, sides = entry.annotations, np.array([facts.width, facts.height])
        self.findings += _misfits(entry, facts)
        polygons, crossed = untangle(found.polygons() * (sides if found.normalised else 1))
        labels = np.array([self._numbers.get(class_key(name), -1) for name in found.names], np.int64)
        flat = have_no_area(polygons)
        outside = ~flat & ((polygons.max(1) <= 0) | (polygons.min(1) >= sides)).any(1)

        self._note("error", found, labels < 0, "is of a class that is not listed", self._class_hint)
        self._note("warning", found, flat, "is degenerate (it has no area), so it is left out")
        problem = f"is outside the {facts.width}x{facts.height} image, so it is left out"
        self._note("warning", found, outside, problem, "Was the image resized after it was labelled?")
        self._note("warning", found, crossed & ~flat, "has edges that cross, so its corners are put in order")
        kept = (labels >= 0) & ~flat & ~outside
        objects = polygons[kept], labels[kept], np.array(found.difficult, bool)[kept]
        return Sample(entry.name, entry.image, (facts.height, facts.width), *objects)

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


def _misfits(entry: Entry, facts: _Facts) -> Iterator[Finding]:
    """Signs that the boxes were not drawn on this picture's pixels."""
    found = entry.annotations
    height, width = found.stated_size or (facts.height, facts.width)
    if (height, width) != (facts.height, facts.width):
        problem = f"is {facts.width}x{facts.height}, but {found.path.name} says {width}x{height}"
        hint = "Its boxes would not fit. Was it resized, or does it have an EXIF rotation?"
        yield Finding("error", entry.image, problem, hint)
    elif facts.orientation != 1:
        problem = "has an EXIF rotation; its boxes are taken to fit the upright picture"
        hint = "If they were drawn on the picture as stored, remove the EXIF tag."
        yield Finding("warning", entry.image, problem, hint)
    values = chain.from_iterable(found.corners)
    if not found.normalised and 0 < max(values, default=0) <= 1:
        hint = "This format is in pixels. Multiply by the image's width and height."
        yield Finding("error", found.path, f"{found.places[0]}: no corner is past 1, as if normalised", hint)
