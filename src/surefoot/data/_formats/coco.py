"""COCO JSON with detectron2's five-number boxes: centre, width, height, and degrees anticlockwise."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.data._classes import checked_names, class_key
from surefoot.data._io.folders import entries, first_folder
from surefoot.data._io.images import list_images
from surefoot.data._io.text import MAX_BOXES, MAX_COORDINATE, MAX_WHOLE_SPLIT_BYTES, read_text
from surefoot.data._left_out import folders_near
from surefoot.data._listing import SPLIT_NAMES, FileIndex, split_folders, split_roots
from surefoot.data._registry import register_format
from surefoot.data._report import Finding, Findings, first_few, shorten
from surefoot.data._rotated.label_files import IMAGE_FOLDERS, UNSPLIT, Annotations, Entry, LabelFiles
from surefoot.errors import InputError

_FIVE_NUMBERS = re.compile(rb'"bbox"\s*:\s*\[(?:[^,\[\]]{1,200},){4}[^,\[\]]{1,200}\]')
_COCO_KEYS = re.compile(rb'"(?:images|annotations|categories)"\s*:\s*\[')
_BYTES_JUDGED = 2**19  # at each end
_FILES_JUDGED = 30
_BOX_FORM = "A bbox is [centre x, centre y, width, height, degrees anticlockwise], in pixels."
_BOX_KEY = re.compile(r'"bbox"\s*:')
# By the length of a box: detectron2's BoxMode, as a number or a name.
_MODES = {4: (None, 1, "XYWH_ABS"), 5: (None, 4, "XYWHA_ABS")}
_NOT_SCORED = ("iscrowd", "ignore", "difficult")
_ANGLES_JUDGED = 5


def recognise(root: Path, named: bool = False) -> bool:
    """A folder of JSON files alone is the dataset's `annotations`, and not its root."""
    if root.name.lower() == "annotations":
        return False
    return any(named or _FIVE_NUMBERS.search(ends) for ends in _coco_files(root).values())


def read(root: Path) -> LabelFiles:
    listing, files = LabelFiles(root), list_images(root, recursive=True)
    spellings: dict[str, str] = {}
    for split, path in _by_split(root, listing.findings).items():
        classes, images, notes = read_coco(path)
        listing.findings += notes
        spellings |= {class_key(name): name for name in classes if class_key(name) not in spellings}
        if images:
            listing.splits[split] = _entries(images, split, files, root, listing.findings)
    listing.settle_splits()
    listing.classes = checked_names(list(spellings.values()), root)
    return listing


def _coco_files(root: Path, parts: Iterable[Path] = ()) -> dict[Path, bytes]:
    """Each with its first and last bytes. By default, those in `root` and in the folders of its splits."""
    parts = list(parts or [root, *split_folders(root).values()])
    folders = [*parts, *filter(None, (first_folder(part, ["annotations"]) for part in parts))]
    files: dict[Path, bytes] = {}
    for folder in folders:
        names = [entry.name for entry in entries(folder) if entry.name.lower().endswith(".json")]
        files |= {folder / name: _ends(folder / name) for name in names[:_FILES_JUDGED]}
    return {path: ends for path, ends in files.items() if _COCO_KEYS.search(ends)}


def _ends(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            head = file.read(_BYTES_JUDGED)
            file.seek(max(len(head), path.stat().st_size - _BYTES_JUDGED))
            return (head + file.read()).replace(b"\0", b"")  # which leaves UTF-16 readable
    except OSError:
        return b""


def _by_split(root: Path, findings: Findings) -> dict[str, Path]:
    groups: dict[str, list[Path]] = {}
    for path in _coco_files(root):
        groups.setdefault(_split_of(path.relative_to(root)), []).append(path)
    for split, whole in split_roots(root, IMAGE_FOLDERS).items() if UNSPLIT not in groups else ():
        if split not in groups and (inside := list(_coco_files(root, [whole]))):
            groups[split] = inside
    read = {path for paths in groups.values() for path in paths}
    wholes = {path.parent.parent for path in read if path.parent.name.lower() == "all"}
    near = _coco_files(root, [folder for folder in folders_near(root) if folder.parent not in wholes])
    unread = [shorten(path, root) for path in near if path not in read]
    hint = "A split's file goes in the dataset's folder, in annotations, or in the split's folder."
    findings.warn_of(unread, root, "COCO files in no split are left out:", hint)
    if len(groups) > 1:
        problem = "is left out, since its name has no train, val or test in it"
        findings += [Finding("warning", path, problem) for path in groups.pop(UNSPLIT, [])]
    for split, paths in groups.items():
        if len(paths) > 1:
            names = first_few([shorten(path, root) for path in paths])
            problem = f"has several {split or 'COCO'} files: {names}"
            hint = "Keep one for each split, with the split in its name."
            raise InputError(problem, source=root, hint=hint)
    return {split: groups[split][0] for split in (UNSPLIT, *SPLIT_NAMES.values()) if split in groups}


def _split_of(path: Path) -> str:
    words = re.findall("[a-z]+", str(path).lower().replace("trainval", "train"))
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), UNSPLIT)


def _entries(
    images: list[tuple[str, Annotations]], split: str, files: list[Path], root: Path, findings: Findings
) -> list[Entry]:
    every = FileIndex(files)
    if (whole := Path(images[0][1].path).parent).name.lower() == "all" and whole != root:
        files = [path for path in files if path.is_relative_to(whole)]  # Its subsets are beside it.
    own = FileIndex(path for path in files if _split_of(path.parent.relative_to(root)) == split)
    found: dict[str, Entry] = {}
    for file_name, annotations in images:
        # A missing val/1.jpg must not be taken for train/1.jpg.
        at_home = split and own and _split_of(Path(file_name).parent) in (split, UNSPLIT)
        matches = (own if at_home else every).find(file_name)
        if len(matches) != 1:
            problem = f"{file_name!r} names {'several images' if matches else 'no image'} in {root}"
            findings.error(annotations.path, problem)
            continue
        (image,) = matches
        name = image.stem if image.stem not in found else image.relative_to(root).as_posix()
        if any(found[taken].image == image for taken in (image.stem, name) if taken in found):
            findings.error(annotations.path, f"lists the image {file_name!r} twice")
            continue
        found[name] = Entry(name, image, annotations)
    return list(found.values())


class CocoFile(NamedTuple):
    """`images` has each image's `file_name` and objects."""

    classes: list[str]
    images: list[tuple[str, Annotations]]
    findings: list[Finding]


def read_coco(path: Path) -> CocoFile:
    text = read_text(path, MAX_WHOLE_SPLIT_BYTES)
    content = _parse(path, text)
    categories = _by_id(content, "categories", "name", path)
    images = _by_id(content, "images", "file_name", path)
    objects = _records(content, "annotations", path) if "annotations" in content else []
    if not objects:
        return CocoFile([], [], [Finding("warning", path, "has no annotations, so it is left out")])
    boxes = [box for one in objects if isinstance(box := one.get("bbox"), list)]
    if boxes and all(len(box) == 4 for box in boxes):
        raise InputError("has only upright boxes, of four numbers", source=path, hint=_BOX_FORM)

    crowded, count = Counter(_id(one.get("image_id")) for one in objects).most_common(1)[0]
    if count > MAX_BOXES:
        problem = f"gives the image {crowded} more than the limit of {MAX_BOXES:,} boxes"
        raise InputError(problem, source=path, hint="Cut it into parts.")
    found = {key: Annotations(path, stated_size=_size(image)) for key, image in images.items()}
    findings = Findings()
    for place, one in zip(_places(text, objects), objects, strict=True):
        try:
            annotations = _look_up(found, one, "image_id")
            name = _look_up(categories, one, "category_id")["name"].strip()
            difficult = any(one.get(key) not in (None, 0, "0") for key in _NOT_SCORED)
            annotations.add(place, name, _corners(one), difficult)
        except InputError as error:
            findings.error(path, f"{place}: {error.problem}", error.hint)
    if not findings and _like_radians([box[4] for box in boxes if len(box) == 5 and box[4]]):
        problem = "every angle is tiny, as if in radians, but they are read as degrees"
        findings.warn(path, problem, _BOX_FORM)
    in_order = sorted(categories, key=lambda key: (len(key), key))
    classes = [categories[key]["name"].strip() for key in in_order]
    return CocoFile(classes, [(image["file_name"], found[key]) for key, image in images.items()], findings)


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}: is not valid JSON at column {error.colno} ({error.msg})"
        raise InputError(problem, source=path, position=(error.lineno,)) from None
    except (RecursionError, ValueError):
        raise InputError("is nested too deeply, or has an endless number", source=path) from None
    return content if isinstance(content, dict) else {}


def _records(content: dict[str, Any], key: str, path: Path) -> list[dict[str, Any]]:
    records = content.get(key)
    if not (isinstance(records, list) and all(isinstance(record, dict) for record in records)):
        hint = "A COCO file has the lists 'images', 'annotations' and 'categories'."
        raise InputError(f"has no list of objects under {key!r}", source=path, hint=hint)
    return records


def _by_id(content: dict[str, Any], key: str, needed: str, path: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for number, record in enumerate(_records(content, key, path)):
        if (identity := _id(record.get("id"))) is None or not isinstance(record.get(needed), str):
            raise InputError(f"{key}[{number}] needs an 'id' and a {needed!r}", source=path)
        if found.setdefault(identity, record) is not record:
            raise InputError(f"two of its {key} have the id {identity}", source=path)
    return found


def _id(value: Any) -> str | None:
    """The same for 7, 7.0 and "7"."""
    return str(value).removesuffix(".0") if isinstance(value, int | float | str) else None


def _look_up(known: dict[str, Any], record: dict[str, Any], key: str) -> Any:
    if (identity := _id(record.get(key))) is None or identity not in known:
        raise InputError(f"its {key}, {identity}, is not one that the file lists")
    return known[identity]


def _size(image: dict[str, Any]) -> tuple[int, int] | None:
    size: Any = image.get("height"), image.get("width")
    return size if all(isinstance(side, int) and side for side in size) else None


def _places(text: str, objects: list[dict[str, Any]]) -> Iterator[str]:
    """The parser keeps no positions, but the boxes come in the text's order."""
    starts = [match.start() for match in _BOX_KEY.finditer(text)]
    in_step = len(starts) == sum("bbox" in one for one in objects)
    line, offset, upcoming = 1, 0, iter(starts)
    for number, one in enumerate(objects):
        place = f"annotation {identity}" if (identity := _id(one.get("id"))) else f"annotations[{number}]"
        if in_step and "bbox" in one:
            start = next(upcoming)
            line, offset = line + text.count("\n", offset, start), start
            place = f"line {line}, {place}"
        yield place


def _corners(record: dict[str, Any]) -> list[float]:
    box = record.get("bbox")
    if not (isinstance(box, list) and len(box) in _MODES and all(map(_is_coordinate, box))):
        raise InputError(f"its bbox, {str(box)[:80]}, is not five finite numbers", hint=_BOX_FORM)
    if record.get("bbox_mode") not in _MODES[len(box)]:
        problem = f"its bbox_mode, {str(record['bbox_mode'])[:40]}, is not {_MODES[len(box)][-1]}"
        raise InputError(problem, hint=_BOX_FORM)
    x, y, width, height, degrees = (
        box if len(box) == 5 else (box[0] + box[2] / 2, box[1] + box[3] / 2, *box[2:], 0)
    )
    if width < 0 or height < 0:
        raise InputError(f"its bbox, {box}, has a negative side", hint=_BOX_FORM)
    cos, sin = math.cos(math.radians(degrees)), -math.sin(math.radians(degrees))
    corners = []
    for along, across in ((-width, -height), (width, -height), (width, height), (-width, height)):
        corners += [x + (along * cos - across * sin) / 2, y + (along * sin + across * cos) / 2]
    return corners


def _is_coordinate(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= MAX_COORDINATE


def _like_radians(angles: list[float]) -> bool:
    return len(angles) >= _ANGLES_JUDGED and max(map(abs, angles)) <= 2 * math.pi


register_format(
    "coco",
    task="rotated",
    recognise=recognise,
    read=read,
    layout="JSON files with five-number boxes, such as annotations/train.json, and their images",
    folders=(*IMAGE_FOLDERS, "annotations"),
    accept=partial(recognise, named=True),
    priority=-34,
)
