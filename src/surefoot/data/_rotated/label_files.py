"""What label files say, and finding them beside their images: DOTA's and YOLO's have one object a line."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot.data._classes import class_key, distinct_classes
from surefoot.data._io.folders import comparable, name_under, namesake_error, subfolders, walk
from surefoot.data._io.images import IMAGE_SUFFIXES, list_images
from surefoot.data._io.text import (
    Line,
    count_of,
    is_comment,
    is_number,
    lines_of,
    numbers,
    object_lines,
    read_objects_text,
    split_fields,
)
from surefoot.data._listing import NOT_LABELS, Listing, find_lists, split_folders, split_roots
from surefoot.data._repeats import Repeats
from surefoot.data._report import Finding, nothing_labelled, shorten
from surefoot.errors import InputError

# Version 1.0 has the first 15, and 1.5 the first 16.
DOTA_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle", "ship"),
    *("tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout", "harbor"),
    *("swimming-pool", "helicopter", "container-crane", "airport", "helipad"),
)
_DOTA_FORM = "A line is 'x1 y1 x2 y2 x3 y3 x4 y4 class difficult', in pixels; difficult is 0, 1 or 2."
_DOTA_HEADER = re.compile(r"""["']?(imagesource|gsd|acquisition dates?)["']?\s*:""", re.IGNORECASE)
_DIFFICULT = {"0": False, "1": True, "2": True, "false": False, "true": True}
_ZERO_DECIMALS = re.compile(r"[.,]0*$")
_ERRORS_A_FILE = 10
_LINES_JUDGED = 9
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
UNSPLIT = ""
DOTA_VERSIONS = {version: f"labeltxt-v{version}" for version in ("1.0", "1.5", "2.0")}
DOTA_FOLDERS = ("labeltxt", *DOTA_VERSIONS.values(), "annfiles")
_VERSIONED = re.compile(r"labeltxt-v(1\.0|1\.5|2\.0)|dota-v(1\.5|2\.0)_(?:train|val)", re.IGNORECASE)
_DOWNLOAD_PART = re.compile(r"part\d+")
# DOTA ships axis-aligned boxes, in the same form, and other notes beside its rotated boxes.
_OTHER_LABELS = re.compile(r"hbb|task2|reclabel|^meta$", re.IGNORECASE)
_FILES_JUDGED = 50
_SAME_NAME = "Images and label files are matched by name."


@dataclass
class Annotations:
    """One image's objects, in parallel lists.

    Attributes:
        places: Where in `path` each object is, such as "line 3".
        normalised: Whether corners are fractions of the image's sides, and not pixels.
        stated_size: The (height, width) that the file gives the image.
        counts_difficult: Whether objects that are marked difficult are scored all the same.
    """

    path: Path | str
    normalised: bool = False
    stated_size: tuple[int, int] | None = None
    counts_difficult: bool = False
    places: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    corners: list[Sequence[float]] = field(default_factory=list)
    difficult: list[bool] = field(default_factory=list)
    errors: list[Finding] = field(default_factory=list)

    def add(self, place: str, name: str, corners: Sequence[float], difficult: bool = False) -> None:
        self.places.append(place)
        self.names.append(name)
        self.corners.append(corners)
        self.difficult.append(difficult)

    def fail(self, error: InputError) -> None:
        self.errors.append(Finding.of(self.path, error))

    def polygons(self) -> np.ndarray:
        return np.array(self.corners, np.float64).reshape(-1, 4, 2)

    def repeats(self) -> Repeats:
        """Whichever corner each starts from."""
        corners = np.sort(self.polygons().view(np.complex128)[..., 0])
        keys = {name: class_key(name) for name in set(self.names)}
        return Repeats(map(keys.get, self.names), corners)


class Entry(NamedTuple):
    """`image` is a path, or a function that fetches a user's image."""

    name: str
    image: Any
    annotations: Annotations

    @property
    def files(self) -> list[Path]:
        return [self.image, Path(self.annotations.path)]


def classes_among(names: Iterable[str]) -> tuple[str, ...]:
    return distinct_classes(names, DOTA_CLASSES)


def is_later_dota(path: Path) -> bool:
    """Whether the nearest of a label file's folders that has a version in its name is of 1.5 or 2.0."""
    matches = filter(None, map(_VERSIONED.fullmatch, reversed(path.parts)))
    return next((match[1] != "1.0" for match in matches), False)


def difficult_rule(count: int, counted: bool) -> str:
    """The development kit's script for 1.5 clears every mark. It has none for 2.0, which follows 1.5."""
    rule = "scored like any other, by DOTA 1.5's rule" if counted else "not scored, by DOTA 1.0's rule"
    return f"Difficult objects ({count:,}) are {rule}."


def read_dota(path: Path, counts_difficult: bool = False) -> Annotations:
    found = Annotations(path, counts_difficult=counts_difficult)

    def parse(line: Line, fields: list[str]) -> None:
        if _DOTA_HEADER.match(line.text):
            return
        if len(fields) < 9:
            raise line.error(f"has {count_of(fields)}, but needs 9 or 10", _DOTA_FORM)
        corners = numbers(fields[:8], line, _DOTA_FORM)
        *words, flag = fields[8:] if len(fields) > 9 else (fields[8], "0")
        if len(fields) != 10 and not _is_name(words):
            raise line.error(f"after the corners comes {' '.join(fields[8:12])!r}, not a class", _DOTA_FORM)
        if (difficult := _DIFFICULT.get(_ZERO_DECIMALS.sub("", flag).lower())) is None:
            raise line.error(f"difficult is {flag[:40]!r}", _DOTA_FORM)
        found.add(f"line {line.number}", " ".join(words), corners, difficult)

    return parse_lines(path, found, parse)


def is_dota(path: Path) -> bool | None:
    """Whether most of a file's first lines are DOTA's. None if it has none that can be read."""
    try:
        lines = lines_of(read_objects_text(path), path)
        texts = list(islice((line.text for line in lines if not is_comment(line.text)), _LINES_JUDGED))
    except InputError:
        return None
    votes = [_DOTA_HEADER.match(text) is not None or _names_a_class(split_fields(text, 9)) for text in texts]
    return 2 * sum(votes) >= len(votes) if votes else None


def _is_name(words: list[str]) -> bool:
    """Such as "Boeing 737", but not a ninth corner value, a second flag, or the next line run on."""
    numeric = [word for word in words if is_number(word)]
    return not is_number(words[0]) and len(numeric) <= 1 and not _DIFFICULT.keys() & numeric


def _names_a_class(fields: list[str]) -> bool:
    return len(fields) > 8 and is_number(fields[0]) and not is_number(fields[8])


def parse_lines(path: Path, found: Annotations, parse: Callable[[Line, list[str]], None]) -> Annotations:
    try:
        lines = list(object_lines(path, 9))
    except InputError as error:
        found.fail(error)
        return found
    for line, fields in lines:
        try:
            parse(line, fields)
        except InputError as error:
            if len(found.errors) == _ERRORS_A_FILE:
                found.fail(line.error(f"is malformed too; after {_ERRORS_A_FILE} errors the rest is unread"))
                break
            found.fail(error)
    return found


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
    splits = _splits(root) | split_roots(root, IMAGE_FOLDERS)
    parts = [Part(split, _image_folders(part), labels_in(part)) for split, part in splits.items()]
    return [part for part in parts if part.images]


def label_files(folder: Path, is_label: Callable[[Path], bool | None]) -> Iterator[Path]:
    """`is_label` decides for such as `test.txt`, which may be a list, or the labels of `test.jpg`."""
    for path in walk(folder, (".txt",), recursive=True):
        inner = path.relative_to(folder).parts
        is_wanted = inner[-1].lower() not in NOT_LABELS or is_label(path)
        if is_wanted and not any(map(_OTHER_LABELS.search, inner[:-1])):
            yield path


def holds_dota(folder: Path) -> bool | None:
    """Whether the labels in `folder` are DOTA's. None if it holds masks, or no label files."""
    files = walk(folder, (".txt", *IMAGE_SUFFIXES), recursive=True)
    first = list(islice((path for path in files if path.name.lower() not in NOT_LABELS), _FILES_JUDGED))
    texts = [path for path in first if path.suffix.lower() == ".txt"]
    if 2 * len(texts) <= len(first):
        return None
    votes = list(islice((vote for vote in map(is_dota, texts) if vote is not None), 3))
    return 2 * sum(votes) > len(votes)


class LabelFiles(Listing):
    """Its samples are entries.

    Args:
        spelt_out: Whether each object has its class's name, so that a slip of the finger makes a new class.
    """

    def __init__(self, root: Path, *, spelt_out: bool = False) -> None:
        super().__init__(root)
        self.spelt_out = spelt_out

    def add(self, part: Part, read: Callable[[Path], Annotations], *, optional: bool) -> None:
        """Read the label file of each image. If that is `optional`, an image without one has no objects."""
        images = _by_stem([path for folder in part.images for path in list_images(folder, recursive=True)])
        files = label_files(part.labels, lambda path: comparable(path.stem) in images) if part.labels else ()
        labels = _by_stem(list(files))
        if not part.labels or not labels:
            if images and part.split != "test":  # test labels are often withheld
                problem = f"none of its {len(images)} images has a label file, so they are left out"
                self.findings.warn(part.images[0], problem)
            return
        entries, bare = [], []
        for stem, namesakes in images.items():
            for name, image, label in self._match(namesakes, labels.pop(stem, []), part.images, part.labels):
                if label or optional:
                    entries.append(Entry(name, image, read(label) if label else Annotations(image)))
                if not label:
                    bare.append(image)
        if optional:
            problem = "images without a label file are taken to have no objects:"
            self.findings.warn_of([image.name for image in bare], part.labels, problem)
        else:
            hint = f"Add one to {part.labels}, empty if there are no objects, or move the image away."
            self.findings += [
                Finding("error", one, "has no label file", f"{hint} {_SAME_NAME}") for one in bare
            ]
        for label in chain.from_iterable(labels.values()):
            self.findings.warn(label, "has no image, so it is left out", _SAME_NAME)
        if entries:
            self.splits.setdefault(part.split, []).extend(entries)

    def settle_splits(self, lists: Mapping[str, Sequence[Path]] | None = None) -> None:
        """Where the folders do not give them, lists do, or else some images are held out."""
        if not any(self.splits.values()):
            raise nothing_labelled("image", self.root, self.findings)
        if lists := lists or (find_lists(self.root) if UNSPLIT in self.splits else None):
            by_image = {entry.image: entry for entry in chain.from_iterable(self.splits.values())}
            self.splits = self.divide(by_image, lists, "image")
        elif UNSPLIT in self.splits:
            hint = "To choose them yourself, use train and val folders, or list their names in val.txt."
            self.splits = self.hold_out(self.splits[UNSPLIT], "image", hint)

    def object_names(self) -> Iterator[str]:
        return (name for part in self.splits.values() for entry in part for name in entry.annotations.names)

    def _match(
        self, images: list[Path], labels: list[Path], image_folders: list[Path], label_folder: Path
    ) -> Iterator[tuple[str, Path, Path | None]]:
        """Files that share a stem are told apart by the subfolders that they are in."""
        if len(images) == 1 and len(labels) <= 1:
            yield images[0].stem, images[0], next(iter(labels), None)
            return
        names = [name_under(next(filter(one.is_relative_to, image_folders)), one) for one in images]
        by_name = {comparable(name_under(label_folder, label)): label for label in labels}
        keys = list(map(comparable, names))
        if len(set(keys)) == len(images) and len(by_name) == len(labels) and by_name.keys() <= set(keys):
            yield from zip(names, images, map(by_name.get, keys), strict=True)
        else:
            first, other, *_ = images if len(images) > 1 else labels
            self.findings.append(Finding.of(first, namesake_error(first, shorten(other, self.root))))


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
