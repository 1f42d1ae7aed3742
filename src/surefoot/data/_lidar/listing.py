"""From the files that a format finds to its dataset: pairing them, splitting them and reading labels."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from surefoot.data._classes import MAX_CLASSES, class_key, distinct_classes, read_class_names
from surefoot.data._io.folders import find_file, is_digits, named_files
from surefoot.data._lidar.camera import Camera
from surefoot.data._lidar.dataset import OTHER, Files, Frame, LidarDataset
from surefoot.data._lidar.kitti_files import KITTI_CLASSES, KittiObjects
from surefoot.data._locate import CLASS_LIST
from surefoot.data._report import Finding, first_few, nothing_labelled
from surefoot.data._splits import SPLIT_NAMES, find_lists, hold_out, listed_splits
from surefoot.errors import InputError

NOT_LABELS = frozenset({CLASS_LIST, "readme.txt", "trainval.txt", *(f"{name}.txt" for name in SPLIT_NAMES)})
T = TypeVar("T")

_NO_LABELS = "has no label file"
_SAME_NAME = "The files of a frame are matched by name."


class Labelled(NamedTuple):
    """A frame's text files. `boxes` is `(N, 7)` float32, and `lines` has the number of each one's line."""

    boxes: np.ndarray
    names: tuple[str, ...]
    lines: tuple[int, ...]
    camera: Camera | None = None
    objects: KittiObjects | None = None


@dataclass
class Listing:
    """`unlabelled` are the scans of a test split that has no labels."""

    root: Path
    splits: dict[str, tuple[Files, ...]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    unlabelled: Sequence[Path] = ()

    def files(
        self, folder: Path | None, suffixes: tuple[str, ...], *, nested: bool = False, of: Container[str] = ()
    ) -> dict[str, Path]:
        """By the path under `folder`, without its suffix. `test.txt` is a list, unless `of` has its key."""
        return named_files(folder, suffixes, self.findings, nested=nested, skip=NOT_LABELS, unless=of)

    def pair(self, clouds: Mapping[str, Path], labels: Mapping[str, Path]) -> list[str]:
        """The keys that have both files."""
        hint = f"Add one, empty if there are no objects, or move the scan away. {_SAME_NAME}"
        self.findings += [
            Finding("error", cloud, _NO_LABELS, hint) for key, cloud in clouds.items() if key not in labels
        ]
        if spare := [path for key, path in labels.items() if key not in clouds]:
            problem = f"label files with no scan are left out: {first_few([path.name for path in spare], 3)}"
            self.findings.append(Finding("warning", spare[0].parent, problem, _SAME_NAME))
        return [key for key in clouds if key in labels]

    def settle_splits(self, listable: Iterable[str]) -> None:
        """Where the folders give only frames to train on, lists divide them, or else some are held out."""
        self.splits = {split: entries for split, entries in self.splits.items() if entries}
        if not self.splits:
            raise nothing_labelled("scan", self.root, self.findings)
        if "train" not in self.splits or "val" in self.splits:
            return
        entries = self.splits.pop("train")
        if found := find_lists(self.root, set(listable) - self.splits.keys()):
            lists = {split: [path] for split, path in found.items()}
            by_cloud = {entry.cloud: entry for entry in entries}
            splits = listed_splits(by_cloud, lists, self.root, self.findings, "scan")
            self._excuse_unlisted()
        else:
            hint = "To choose them yourself, list their names in ImageSets/train.txt and ImageSets/val.txt."
            splits, note = hold_out(entries, self.root, noun="frames", hint=hint)
            self.findings.insert(0, note)
        self.splits = splits | self.splits

    def attempt(self, read: Callable[[Path], T], path: Path) -> T | None:
        """None if the file has an error, which becomes a finding."""
        try:
            return read(path)
        except InputError as error:
            self.findings.append(Finding.of(path, error))
            return None

    def dataset(self, kind: type[LidarDataset], read: Callable[[Files], Labelled | None]) -> LidarDataset:
        """`read` gives None for a frame with an error."""
        listed = dict.fromkeys(chain.from_iterable(self.splits.values()))
        sound = {files: own for files in listed if (own := read(files)) and self._has_solid_boxes(files, own)}
        classes = _classes(self.root, (name for own in sound.values() for name in own.names))
        numbers = {str(number): number for number in range(len(classes))}
        numbers |= {class_key(name): number for number, name in enumerate(classes)}
        frames = {}
        for files, own in sound.items():
            labels = np.array([numbers.get(class_key(name), OTHER) for name in own.names], np.int64)
            lines = tuple(zip(own.lines, own.names, strict=True))
            if OTHER in labels:
                line, name = lines[labels.argmin()]
                problem = f"line {line}: the class {name!r} is not in {CLASS_LIST}"
                hint = f"It lists, from 0: {first_few(classes, 20)}."
                self.findings.append(Finding("error", files.labels, problem, hint))
            else:
                frame = Frame(
                    files.name, files.cloud, own.camera, files.image, own.objects, own.boxes, labels
                )
                frame.files, frame.lines, frames[files] = files, lines, frame
        splits = {name: tuple(filter(None, map(frames.get, part))) for name, part in self.splits.items()}
        dataset = kind(splits, classes)
        dataset._findings, dataset.unlabelled = tuple(self.findings), self.unlabelled
        return dataset

    def _has_solid_boxes(self, files: Files, own: Labelled) -> bool:
        sides = own.boxes[:, 3:6].min(1)
        for row in np.flatnonzero(sides <= 0)[:1]:
            problem = f"line {own.lines[row]}: the {own.names[row]!r} box has a side of {sides[row]:g}"
            self.findings.append(Finding("error", files.labels, problem, "Every side must be above zero."))
        return bool((sides > 0).all())

    def _excuse_unlisted(self) -> None:
        """The lists decide what is needed, and name any listed scan that has no labels."""
        bare = [Path(finding.file) for finding in self.findings if finding.problem == _NO_LABELS]
        if bare:
            self.findings = [finding for finding in self.findings if finding.problem != _NO_LABELS]
            problem = f"scans with no label file are left out: {first_few([path.name for path in bare], 3)}"
            self.findings.append(Finding("warning", bare[0].parent, problem))


def _classes(root: Path, names: Iterable[str]) -> tuple[str, ...]:
    if listed := find_file(root, CLASS_LIST):
        return read_class_names(listed)
    classes = distinct_classes(names, KITTI_CLASSES)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"has more than the limit of {MAX_CLASSES:,} classes", source=root)
    if all(map(is_digits, classes)):
        return tuple(sorted(classes, key=int))
    return classes
