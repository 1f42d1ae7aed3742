"""Folders of images beside folders of label files, which is how DOTA and YOLO are both laid out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from surefoot.data._io.folders import comparable, subfolders, walk
from surefoot.data._io.images import IMAGE_SUFFIXES, list_images
from surefoot.data._locate import CLASS_LIST
from surefoot.data._report import Finding, first_few, shorten
from surefoot.data._splits import SPLIT_NAMES, split_folders
from surefoot.data.rotated.annotations import Annotations, Entry
from surefoot.data.rotated.label_files import is_dota

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
UNSPLIT = ""

_DOWNLOAD_PART = re.compile(r"part\d+")
# DOTA ships upright boxes, in the same form, and other notes beside its rotated boxes.
_OTHER_LABELS = re.compile(r"hbb|task2|reclabel|^meta$", re.IGNORECASE)
_NOT_LABELS = frozenset({CLASS_LIST, "readme.txt", *(f"{name}.txt" for name in SPLIT_NAMES)})
_FILES_JUDGED = 50
_SAME_NAME = "Images and label files are matched by name."


class Part(NamedTuple):
    split: str
    images: list[Path]
    labels: Path | None


def find_parts(root: Path, labels_in: Callable[[Path], Path | None]) -> list[Part]:
    """For `images` alone, `images/train` or `train/images`. `labels_in` finds a folder's folder of labels."""
    if (images := _image_folders(root)) and (labels := labels_in(root)):
        if not (splits := _splits(images[0])):
            return [Part(UNSPLIT, images, labels)]
        beside = _splits(labels)
        return [Part(split, [folder], beside.get(split)) for split, folder in splits.items()]
    parts = [Part(split, _image_folders(part), labels_in(part)) for split, part in _splits(root).items()]
    return [part for part in parts if part.images]


def label_files(folder: Path, is_label: Callable[[Path], bool | None]) -> Iterator[Path]:
    """`is_label` decides for such as `test.txt`, which may be a list, or the labels of `test.jpg`."""
    for path in walk(folder, (".txt",), recursive=True):
        inner = path.relative_to(folder).parts
        is_wanted = inner[-1].lower() not in _NOT_LABELS or is_label(path)
        if is_wanted and not any(map(_OTHER_LABELS.search, inner[:-1])):
            yield path


def holds_dota(folder: Path) -> bool | None:
    """Whether the labels in `folder` are DOTA's. None if it holds masks, or no label files."""
    files = walk(folder, (".txt", *IMAGE_SUFFIXES), recursive=True)
    first = list(islice((path for path in files if path.name.lower() not in _NOT_LABELS), _FILES_JUDGED))
    texts = [path for path in first if path.suffix.lower() == ".txt"]
    if 2 * len(texts) <= len(first):
        return None
    votes = list(islice((vote for vote in map(is_dota, texts) if vote is not None), 3))
    return 2 * sum(votes) > len(votes)


@dataclass
class Pairing:
    """Reads the label file of each image.

    Attributes:
        optional: Whether an image without a label file has no objects, and is not a mistake.
    """

    root: Path
    read: Callable[[Path], Annotations]
    optional: bool
    splits: dict[str, list[Entry]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def add(self, part: Part) -> None:
        images = _by_stem([path for folder in part.images for path in list_images(folder, recursive=True)])
        files = label_files(part.labels, lambda path: comparable(path.stem) in images) if part.labels else ()
        labels = _by_stem(list(files))
        if not part.labels or not labels:
            if images and part.split != "test":  # test labels are often withheld
                problem = f"none of its {len(images)} images has a label file, so they are left out"
                self.findings.append(Finding("warning", part.images[0], problem))
            return
        entries, bare = [], []
        for stem, namesakes in images.items():
            for name, image, label in self._match(namesakes, labels.pop(stem, []), part.images, part.labels):
                if label or self.optional:
                    entries.append(Entry(name, image, self.read(label) if label else Annotations(image)))
                if not label:
                    bare.append(image)
        self._note_bare(bare, part.labels)
        self.findings += [
            Finding("warning", label, "has no image, so it is left out", _SAME_NAME)
            for namesakes in labels.values()
            for label in namesakes
        ]
        if entries:
            self.splits.setdefault(part.split, []).extend(entries)

    def _match(
        self, images: list[Path], labels: list[Path], image_folders: list[Path], label_folder: Path
    ) -> Iterator[tuple[str, Path, Path | None]]:
        """Files that share a stem are told apart by the subfolders that they are in."""
        if len(images) == 1 and len(labels) <= 1:
            yield images[0].stem, images[0], next(iter(labels), None)
            return
        names = [_name_under(image_folders, image) for image in images]
        by_name = {comparable(_name_under([label_folder], label)): label for label in labels}
        keys = set(map(comparable, names))
        if len(keys) == len(images) and len(by_name) == len(labels) and by_name.keys() <= keys:
            yield from (
                (name, image, by_name.get(comparable(name)))
                for name, image in zip(names, images, strict=True)
            )
            return
        first, *others = images if len(images) > 1 else labels
        problem = f"has the same name as {shorten(others[0], self.root)}, so it is unclear which to use"
        self.findings.append(Finding("error", first, problem, "Remove or rename one of them."))

    def _note_bare(self, images: list[Path], labels: Path) -> None:
        if not self.optional:
            hint = f"Add one to {labels}, empty if there are no objects, or move the image away. {_SAME_NAME}"
            self.findings += [Finding("error", image, "has no label file", hint) for image in images]
        elif images:
            names = first_few([image.name for image in images], 3)
            problem = f"images without a label file are taken to have no objects: {names}"
            self.findings.append(Finding("warning", labels, problem))


def _splits(parent: Path) -> dict[str, Path]:
    joint = subfolders(parent).get("trainval")
    return ({"train": joint} if joint else {}) | split_folders(parent)


def _image_folders(parent: Path) -> list[Path]:
    found = subfolders(parent).items()
    return [path for name, path in found if name in IMAGE_FOLDERS or _DOWNLOAD_PART.fullmatch(name)]


def _by_stem(paths: list[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[comparable(path.stem)].append(path)
    return groups


def _name_under(folders: list[Path], path: Path) -> str:
    folder = next(folder for folder in folders if folder in path.parents)
    return path.relative_to(folder).with_suffix("").as_posix()
