"""YOLO's oriented boxes, as Ultralytics and Roboflow lay them out, with a YAML file of classes and splits."""

import os
import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from surefoot.data._classes import MAX_CLASSES, checked_names, in_number_order, read_class_names
from surefoot.data._io.folders import entries, find_file, first_folder
from surefoot.data._io.text import Line, count_of, numbers, read_text
from surefoot.data._io.yaml_text import TextLoader, naming_lines
from surefoot.data._listing import SPLIT_NAMES
from surefoot.data._registry import CLASS_LIST, register_format
from surefoot.data._report import Finding, first_few
from surefoot.data._rotated.label_files import (
    IMAGE_FOLDERS,
    Annotations,
    LabelFiles,
    Part,
    find_parts,
    holds_dota,
    parse_lines,
)
from surefoot.errors import InputError

_YOLO_FORM = "A line is 'class x1 y1 x2 y2 x3 y3 x4 y4': a number from 0, then shares of the image's sides."
MAX_BYTES = 2**20
_USUAL_NAMES = ("data", "dataset")
_HAS_NAMES = re.compile(r"""^[ \t]*["']?names["']?[ \t]*:""", re.MULTILINE | re.IGNORECASE)
_NAMES_FORM = "Write 'names: [plane, ship]', or under 'names:' one indented line such as '0: plane' for each."


def recognise(root: Path, named: bool = False) -> bool:
    return any(
        labels and (named or holds_dota(labels) is False) for _, _, labels in find_parts(root, _labels_in)
    )


def read(root: Path) -> LabelFiles:
    classes, sources, notes = read_description(root)
    parts = find_parts(root, _labels_in)
    folders = [root, *filter(None, [_labels_in(root), *(part.labels for part in parts)])]
    if not classes and (listed := next(filter(None, (find_file(one, CLASS_LIST) for one in folders)), None)):
        classes = read_class_names(listed)

    lists = sources if any(path.is_file() for path in chain(*sources.values())) else None
    if sources and not lists:
        parts = [
            Part(split, [path], _labels_of(path, root)) for split, paths in sources.items() for path in paths
        ]
    listing = LabelFiles(root)
    listing.findings += notes
    for part in parts:
        listing.add(part, partial(read_yolo, classes=classes), optional=True)
    listing.settle_splits(lists)
    if not classes:
        classes = tuple(map(str, range(max(map(int, set(listing.object_names())), default=0) + 1)))
        hint = f"Name them under `names:` in data.yaml, or one a line in {CLASS_LIST}."
        listing.findings.warn(root, "the classes have no names, so they go by their numbers", hint)
    listing.classes = classes
    return listing


def read_yolo(path: Path, classes: Sequence[str] | None) -> Annotations:
    """Without `classes`, an object's name is its class's number."""
    found = Annotations(path, normalised=True)
    count = len(classes) if classes else MAX_CLASSES

    def parse(line: Line, fields: list[str]) -> None:
        if len(fields) != 9:
            upright = ", like an upright box" if len(fields) == 5 else ""
            raise line.error(f"has {count_of(fields)}{upright}, but needs 9", _YOLO_FORM)
        label, *corners = numbers(fields, line, _YOLO_FORM)
        if not (label.is_integer() and 0 <= label < count):
            hint = "Classes count from 0. Is one missing from the list?" if classes else _YOLO_FORM
            raise line.error(f"class {fields[0]} is not one of 0..{count - 1}", hint)
        if min(corners) < -1 or max(corners) > 2:
            raise line.error(f"corner value {max(corners, key=abs):g} is far outside 0..1", _YOLO_FORM)
        found.add(f"line {line.number}", classes[int(label)] if classes else str(int(label)), corners)

    return parse_lines(path, found, parse)


def _labels_in(folder: Path) -> Path | None:
    return first_folder(folder, ["labels"])


def _labels_of(images: Path, root: Path) -> Path | None:
    """The folder whose path has `labels` where that of `images` has `images`."""
    for folder in (images, *images.parents):
        if root in (folder, *folder.parents) and (labels := _labels_in(folder)):
            labels = labels.joinpath(*images.relative_to(folder).parts[1:])
            return labels if labels.is_dir() else None
    return None


class Description(NamedTuple):
    """`sources` has each split's folders of images, or its lists. It is empty unless they can be used."""

    classes: tuple[str, ...] | None
    sources: dict[str, list[Path]]
    findings: list[Finding]


def read_description(root: Path) -> Description:
    paths = [root / entry.name for entry in entries(root) if entry.name.lower().endswith((".yaml", ".yml"))]
    usual = [path for path in paths if path.stem.lower() in _USUAL_NAMES]
    texts = {path: text for path in usual or paths if _HAS_NAMES.search(text := read_text(path, MAX_BYTES))}
    if not texts:
        return Description(None, {}, [])
    if len(texts) > 1:
        problem = f"several files name its classes: {first_few([path.name for path in texts])}"
        raise InputError(problem, source=root, hint="Name the one to use data.yaml, and no other.")
    ((path, text),) = texts.items()
    content = _parse(path, text)
    return Description(_classes(content, path), *_sources(content, path))


def _parse(path: Path, text: str) -> dict[str, Any]:
    with naming_lines(path, text := text.expandtabs(2), _NAMES_FORM):
        content = yaml.load(text, TextLoader)
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _classes(content: dict[str, Any], path: Path) -> tuple[str, ...]:
    names, count = content.get("names"), content.get("nc")
    if isinstance(names, dict) and all(re.fullmatch("[0-9]{1,5}", key) for key in names):
        names = in_number_order([(int(key), name) for key, name in names.items()], path)
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InputError("'names' is not a list of class names", source=path, hint=_NAMES_FORM)
    if isinstance(count, str) and count.isdecimal() and count.lstrip("0") != str(len(names)):
        hint = "Is a name or a comma missing? That would shift every later class."
        raise InputError(f"'nc' is {count[:20]}, but 'names' has {len(names)}", source=path, hint=hint)
    return checked_names(names, path)


def _sources(content: dict[str, Any], path: Path) -> tuple[dict[str, list[Path]], list[Finding]]:
    sources = {}
    for key, split in SPLIT_NAMES.items():
        if (stated := content.get(key, "")) in ("", "~", "null", []):
            continue
        found = [_inside(path.parent, one) for one in (stated if isinstance(stated, list) else [stated])]
        if all(found):
            sources[split] = list(filter(None, found))
        elif split != "test":
            problem = f"what {key!r} names is not in the dataset's folder, so folder names decide the splits"
            return {}, [Finding("warning", path, problem)]
    if len({source.is_file() for paths in sources.values() for source in paths}) > 1:
        hint = "Use one or the other."
        raise InputError("gives its splits as both folders and lists", source=path, hint=hint)
    return sources if "train" in sources else {}, []


def _inside(root: Path, stated: Any) -> Path | None:
    """The longest tail of a path that exists under `root`: these files hold other machines' paths."""
    if not isinstance(stated, str):
        return None
    parts = [part for part in re.split(r"[/\\]+", stated) if part not in ("", ".", "..")][-16:]
    tails = (root.joinpath(*parts[start:]) for start in range(len(parts)))
    found = next((tail for tail in tails if os.path.exists(tail)), None)  # noqa: PTH110 (takes any name)
    # A bare `images` left of `val/images` is not that split.
    return None if found == root / "images" and len(parts) > 1 and parts[-2].lower() in SPLIT_NAMES else found


register_format(
    "yolo",
    task="rotated",
    recognise=recognise,
    read=read,
    layout="images/ and labels/ of oriented boxes, either flat or with splits, and data.yaml",
    folders=(*IMAGE_FOLDERS, "labels"),
    accept=partial(recognise, named=True),
    priority=-33,
)
