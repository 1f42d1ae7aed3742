"""Holding a layout's labels against its scans, which gives the dataset."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from surefoot.data._classes import MAX_CLASSES, class_key, distinct_classes, read_class_names
from surefoot.data._io.cache import Progress, Scan
from surefoot.data._io.folders import find_file
from surefoot.data._locate import CLASS_LIST
from surefoot.data._report import Finding, first_few
from surefoot.data.lidar.camera import Camera
from surefoot.data.lidar.dataset import LidarDataset
from surefoot.data.lidar.kitti_objects import KITTI_CLASSES
from surefoot.data.lidar.layouts.listing import Listing
from surefoot.data.lidar.scan import Annotated, Facts, annotate, scan_frames, sized
from surefoot.errors import InputError

_BOXES_NAMED = 10  # in each frame


def assemble(
    format: str, listing: Listing, progress: Progress | None
) -> tuple[LidarDataset, Scan[Annotated, Facts]]:
    root, findings = listing.root, list(listing.findings)
    entries = dict.fromkeys(chain.from_iterable(listing.splits.values()))
    complete = (entry for entry in entries if entry.calibration or format != "kitti")
    cameras: dict[str, Camera] = {}
    annotated = [one for entry in complete if (one := annotate(entry, findings, cameras))]
    scan = scan_frames(root, annotated, progress=progress)
    findings += scan.failures
    classes = _classes(root, (name for one in annotated for name in one.names))
    numbers = {str(number): number for number in range(len(classes))}
    numbers |= {class_key(name): number for number, name in enumerate(classes)}
    frames = {}
    for one, facts in scan.facts.items():
        labels = [numbers.get(class_key(name)) for name in one.names]
        if None in labels:
            findings.append(_unlisted(one, labels.index(None), classes))
            continue
        findings += _empty_boxes(one, facts)
        if one.entry.full_scan and facts.full_scan_problem:
            hint = "It is not used, since the frame has a reduced scan."
            findings.append(Finding("warning", one.entry.full_scan, facts.full_scan_problem, hint))
        counts = np.array(facts.box_points, np.int64)
        frame = sized(one.frame, facts.image_size)
        frames[one.entry] = replace(frame, labels=np.array(labels, np.int64), box_points=counts)
    splits = {
        split: tuple(frames[entry] for entry in part if entry in frames)
        for split, part in listing.splits.items()
    }
    return LidarDataset(format, root, classes, splits, tuple(findings)), scan


def _classes(root: Path, names: Iterable[str]) -> tuple[str, ...]:
    if listed := find_file(root, CLASS_LIST):
        return read_class_names(listed)
    classes = distinct_classes(names, KITTI_CLASSES)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"has more than the limit of {MAX_CLASSES:,} classes", source=root)
    if all(name.isascii() and name.isdigit() for name in classes):
        return tuple(sorted(classes, key=int))
    return classes


def _unlisted(one: Annotated, row: int, classes: Sequence[str]) -> Finding:
    problem = f"line {one.lines[row]}: the class {one.names[row]!r} is not in {CLASS_LIST}"
    return Finding("error", one.entry.labels, problem, f"It lists, from 0: {first_few(classes, 20)}.")


def _empty_boxes(one: Annotated, facts: Facts) -> Iterator[Finding]:
    rows = [row for row, count in enumerate(facts.box_points) if not count]
    for row in rows[:_BOXES_NAMED]:
        distance = np.hypot(*one.frame.boxes[row, :2])
        problem = f"line {one.lines[row]}: the {one.names[row]!r} box, {distance:.0f} m away, holds no points"
        if row == rows[:_BOXES_NAMED][-1] and len(rows) > _BOXES_NAMED:
            problem += f"; likewise {len(rows) - _BOXES_NAMED:,} more"
        hint = "Such a box is scored, but not trained on. A few are usual, far away or hidden."
        yield Finding("warning", one.entry.labels, problem, hint)
