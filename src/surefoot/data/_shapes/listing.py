"""Finding label files beside their images, and putting them in splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.data._io.folders import comparable, name_under, namesake_error, subfolders, walk
from surefoot.data._io.images import list_images
from surefoot.data._listing import (
    CHOOSE_SPLITS,
    SPLIT_NAMES,
    VOC_FOLDERS,
    Listing,
    find_lists,
    split_folders,
    split_roots,
)
from surefoot.data._report import Finding, counted, nothing_labelled, shorten
from surefoot.data._shapes import Drawing, LabelFile, Shape
from surefoot.data._shapes.lines import label_files

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
UNSPLIT = ""
_DOWNLOAD_PART = re.compile(r"part\d+")
_SAME_NAME = "Images and label files are matched by name."
_MASK_FOLDER = re.compile(
    r"mask|annot$|_labels$|^(annotations?|ann_dir|labels?|gt|gtfine|segmentationclass)$", re.IGNORECASE
)


class Entry(NamedTuple):
    """`image` is a path, or a function that fetches the image. `annotations` is a `LabelFile`."""

    name: str
    image: Any
    annotations: Any

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.image, Path(self.annotations.path)) if isinstance(path, Path)]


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


def has_masks(root: Path) -> bool:
    """Whether a folder of labels holds pictures. Such a dataset is read by those, whatever else it has."""
    folders = (path for part in (root, *_splits(root).values()) for path in subfolders(part).values())
    named = (folder for folder in folders if _MASK_FOLDER.search(folder.name))
    return any(
        next(walk(folder, (".png", ".bmp", ".gif", ".pgm", ".tif", ".tiff"), recursive=True), None)
        for folder in named
    )


def split_of(path: Path) -> str:
    """By the last word in a relative path that names one."""
    words = re.findall("[a-z]+", str(path).lower().replace("trainval", "train"))
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), UNSPLIT)


class LabelledImages(Listing):
    """Its samples are entries.

    Attributes:
        numbers: The dataset's own number for each of `classes`, if it has them. They may have gaps.
        spelt_out: Whether each object has its class's name, so that a slip of the finger makes a new class.
    """

    numbers: tuple[int, ...] = ()
    spelt_out = False

    def add(self, part: Part, read: Callable[[Path], LabelFile], *, optional: bool) -> None:
        """Read the label file of each image. If that is `optional`, an image without one has no objects."""
        images = _by_stem([path for folder in part.images for path in list_images(folder, recursive=True)])
        files = label_files(part.labels, lambda path: comparable(path.stem) in images) if part.labels else ()
        labels = _by_stem(list(files))
        if not part.labels or not labels:
            if images and part.split != "test":  # test labels are often withheld
                problem = f"has {counted(len(images), 'image')} and no label file, so it is left out"
                self.findings.warn(part.images[0], problem)
            return
        entries, bare = [], []
        for stem, namesakes in images.items():
            for name, image, label in self._match(namesakes, labels.pop(stem, []), part.images, part.labels):
                if label or optional:
                    entries.append(Entry(name, image, read(label) if label else Drawing(image)))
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

    def settle_splits(
        self, lists: Mapping[str, Sequence[Path]] | None = None, inner: Sequence[str] = VOC_FOLDERS
    ) -> None:
        """Where the folders do not give them, lists do, or else some images are held out."""
        if not any(self.splits.values()):
            raise nothing_labelled("image", self.root, self.findings)
        if lists := lists or (find_lists(self.root, inner=inner) if UNSPLIT in self.splits else None):
            by_image = {entry.image: entry for entry in self.entries()}
            self.splits = self.divide(by_image, lists, "image")
        elif UNSPLIT in self.splits:
            self.splits = self.hold_out(self.splits[UNSPLIT], "image", CHOOSE_SPLITS)

    def entries(self) -> Iterator[Entry]:
        return chain.from_iterable(self.splits.values())

    def shapes(self) -> Iterator[Shape]:
        return (shape for entry in self.entries() for shape in entry.annotations.shapes)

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
