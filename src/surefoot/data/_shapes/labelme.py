"""LabelMe's JSON, one file an image, as X-AnyLabeling and others write it too."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from surefoot.data._classes import CLASS_LIST, checked_names, distinct_classes, read_classes
from surefoot.data._io.folders import entries, find_file, name_under, subfolders, walk
from surefoot.data._io.images import list_images
from surefoot.data._io.text import MAX_BOXES, read_text
from surefoot.data._listing import SPLIT_NAMES, FileIndex
from surefoot.data._report import first_few, shorten
from surefoot.data._shapes import Drawing, Kind, Shape, is_axis_aligned, kind_of, vertices
from surefoot.data._shapes.json_text import ends_of, parse_object, records, stated_size
from surefoot.data._shapes.listing import IMAGE_FOLDERS, UNSPLIT, Entry, LabelledImages, split_of
from surefoot.errors import InputError

_LABEL_FOLDERS = ("annotations", "annotation", "labels", "label", "json", "jsons", "labelme")
FOLDERS = (*IMAGE_FOLDERS, *_LABEL_FOLDERS)
PARTS = {
    "a JSON file for each image, as NAME.json": r"[.]json$",
    "images, as NAME.jpg": r"[.](jpe?g|png|bmp|tiff?)$",
}
_FORM = "A LabelMe file has a list of 'shapes', each with a 'label' and 'points'."
_KEYS = re.compile(rb'"shapes"\s*:\s*\[\s*[{\]]|"imagePath"\s*:')
_BYTES_JUDGED = 2**14
_FILES_JUDGED = 30
# The least and the most points of each shape type.
_POINTS = {"rectangle": (2, 4), "rotated": (4, 4), "circle": (2, 2), "mask": (2, 2), "line": (2, 2)}
_KINDS = {"rotation": "rotated", "oriented_rectangle": "rotated", "quadrilateral": "polygon"}


def kind(root: Path) -> Kind | None:
    """By a few files. None if `root` is not such a dataset."""
    files = [path for path in _label_files(root, _FILES_JUDGED) if _is_labelme(path)]
    drawings = (_read_file(path)[0] for path in files[:_FILES_JUDGED])
    return kind_of(shape for drawing in drawings for shape in drawing.shapes) if files else None


def read(root: Path) -> LabelledImages:
    """An entry's image is an `EmbeddedImage` where there is no file of it."""
    listing, images = LabelledImages(root), list_images(root, recursive=True)
    index, used = FileIndex(images), dict[Any, Path]()
    groups: dict[str, dict[str, Entry]] = {}
    for path in walk(root, (".json",), recursive=True):
        if not _is_labelme(path):
            if any(image.parent == path.parent for image in index.find(path.stem)):
                listing.findings.error(path, "is not a LabelMe file, though it has an image's name", _FORM)
            continue
        drawing, content = _read_file(path)
        if not content:
            listing.findings += drawing.errors
            continue
        with listing.findings.catching(path):
            image = _image_of(path, content, index, root)
            if used.setdefault(image, path) != path:
                problem = f"labels the same image as {shorten(used[image], root)}"
                raise InputError(problem, hint="Keep one of them, or correct its 'imagePath'.")
            group = groups.setdefault(split_of(path.parent.relative_to(root)), {})
            name = name_under(root, path) if path.stem in group else path.stem
            group[name] = Entry(name, image, drawing)
    if len(groups) > 1:
        outside = [shorten(one.annotations.path, root) for one in groups.pop(UNSPLIT, {}).values()]
        listing.findings.warn_of(outside, root, "files in no split's folder are left out:")
    folders = {image.parent for image in used if isinstance(image, Path)}
    bare = [shorten(image, root) for image in images if image.parent in folders and image not in used]
    hint = "To train on an image that has no objects, save a JSON file with no shapes for it."
    listing.findings.warn_of(bare, root, "images without a JSON file are left out:", hint)
    order = dict.fromkeys([UNSPLIT, *SPLIT_NAMES.values()])
    listing.splits = {split: list(groups[split].values()) for split in order if split in groups}
    listing.settle_splits()
    _settle_classes(listing)
    return listing


@dataclass(frozen=True)
class EmbeddedImage:
    """Called, it gives the RGB pixels of a file's `imageData`."""

    path: Path

    def __call__(self) -> np.ndarray:
        try:
            content = base64.b64decode(parse_object(self.path, read_text(self.path))["imageData"])
            pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
        except (ValueError, KeyError, TypeError, cv2.error):
            pixels = None
        if pixels is None:
            hint = "Put the image's file beside it."
            raise InputError("its 'imageData' is not a readable image", source=self.path, hint=hint)
        return pixels


def _label_files(root: Path, limit: int, depth: int = 2) -> Iterator[Path]:
    """The first few in `root`, and in its folders that are named for splits, images or labels."""
    yield from islice((root / one.name for one in entries(root) if one.name.lower().endswith(".json")), limit)
    for name, folder in subfolders(root).items() if depth else ():
        if name in FOLDERS or name in SPLIT_NAMES:
            yield from _label_files(folder, limit, depth - 1)


def _is_labelme(path: Path) -> bool:
    return _KEYS.search(ends_of(path, _BYTES_JUDGED)) is not None


def _read_file(path: Path) -> tuple[Drawing, dict[str, Any]]:
    """With its JSON object, which is empty if it cannot be read."""
    drawing = Drawing(path)
    try:
        content = parse_object(path, read_text(path))
        if len(shapes := records(content, "shapes", path, _FORM)) > MAX_BOXES:
            raise InputError(f"has more than the limit of {MAX_BOXES:,} shapes", hint="Cut it into parts.")
    except InputError as error:
        drawing.fail(error)
        return drawing, {}
    drawing.stated_size = stated_size(content.get("imageHeight"), content.get("imageWidth"))
    for number, record in enumerate(shapes, start=1):
        try:
            drawing.shapes.append(_shape(f"shape {number}", record))
        except InputError as error:
            drawing.fail(error, f"shape {number}")
    return drawing, content


def _shape(place: str, record: dict[str, Any]) -> Shape:
    name, stated = record.get("label"), str(record.get("shape_type") or "polygon")
    if type(name) not in (str, int) or not str(name).strip():
        raise InputError("has no 'label'", hint=_FORM)
    kind, points = _KINDS.get(stated, stated), vertices(record.get("points"), "'points'")
    if kind in _POINTS and len(points) not in _POINTS[kind]:
        raise InputError(f"is a {stated} of {len(points)} points, but needs {_POINTS[kind][0]}")
    if kind == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = np.sort(points, axis=0)
        points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    elif kind == "rectangle" and not is_axis_aligned(points.round(2)):
        kind = "rotated"
    flags = record.get("flags")
    difficult = record.get("difficult") or (isinstance(flags, dict) and flags.get("difficult"))
    return Shape(place, str(name).strip(), kind, (points,), bool(difficult), record)


def _image_of(path: Path, content: dict[str, Any], index: FileIndex, root: Path) -> Path | EmbeddedImage:
    """Files are renamed in pairs, and `imagePath` then goes stale, so a namesake beside it comes first."""
    stated, split = str(content.get("imagePath") or ""), split_of(path.parent.relative_to(root))
    namesakes = [one for one in index.find(path.stem) if one.stem.lower() == path.stem.lower()]
    named = index.find(f"{path.parent}/{stated}") if stated else []
    beside = [one for one in namesakes if one.parent == path.parent]
    if len(beside) > 1:
        beside = [one for one in beside if one in named] or beside
    for matches in (beside, namesakes if not set(named) & set(namesakes) else [], named):
        own = [one for one in matches if split_of(one.parent.relative_to(root)) in (split, UNSPLIT)]
        if len(own) == 1 and (matches is beside or not content.get("imageData") or own[0] in named):
            return own[0]
    if content.get("imageData"):
        return EmbeddedImage(path)
    if len(named) > 1:
        raise InputError(
            f"{stated!r} names several images: {first_few([shorten(one, root) for one in named], 3)}"
        )
    hint = "Put the image beside it, under the same name."
    raise InputError(f"has no 'imageData', and {stated[:200]!r} names no image in {root}", hint=hint)


def _settle_classes(listing: LabelledImages) -> None:
    """LabelMe's own list is labels.txt."""
    if path := find_file(listing.root, CLASS_LIST) or find_file(listing.root, "labels.txt"):
        listed = read_classes(path)
        listing.classes, listing.numbers = tuple(listed.values()), tuple(listed)
    elif names := distinct_classes((shape.name for shape in listing.shapes()), ()):
        listing.classes, listing.spelt_out = checked_names(names, listing.root), True
