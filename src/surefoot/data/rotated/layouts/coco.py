"""COCO JSON with five-number boxes: finding its files, and the images that they name."""

import re
from pathlib import Path

from surefoot.data._classes import checked_names, class_key
from surefoot.data._io.folders import entries, first_folder
from surefoot.data._io.images import list_images
from surefoot.data._report import Finding, first_few, shorten
from surefoot.data._splits import SPLIT_NAMES, FileIndex, split_folders
from surefoot.data.rotated.annotations import Annotations, Entry, Listing
from surefoot.data.rotated.layouts.coco_json import read_coco
from surefoot.data.rotated.layouts.label_folders import IMAGE_FOLDERS, UNSPLIT
from surefoot.data.rotated.layouts.splitting import settle_splits
from surefoot.errors import InputError

LAYOUT = "JSON files with five-number boxes, such as annotations/train.json, and their images"
FOLDER_NAMES = frozenset({*IMAGE_FOLDERS, "annotations"})

_FIVE_NUMBERS = re.compile(rb'"bbox"\s*:\s*\[(?:[^,\[\]]{1,200},){4}[^,\[\]]{1,200}\]')
_COCO_KEYS = re.compile(rb'"(?:images|annotations|categories)"\s*:\s*\[')
_BYTES_JUDGED = 2**19  # at each end
_FILES_JUDGED = 30


def recognise(root: Path, *, named: bool) -> bool:
    """A folder of JSON files alone is the dataset's `annotations`, and not its root."""
    if root.name.lower() == "annotations":
        return False
    return any(named or _FIVE_NUMBERS.search(ends) for ends in _coco_files(root).values())


def read(root: Path) -> Listing:
    files = list_images(root, recursive=True)
    findings: list[Finding] = []
    spellings: dict[str, str] = {}
    found = {}
    for split, path in _by_split(root, findings).items():
        classes, images, notes = read_coco(path)
        findings += notes
        spellings |= {class_key(name): name for name in classes if class_key(name) not in spellings}
        if images:
            found[split] = _entries(images, split, files, root, findings)
    splits = settle_splits(found, root, findings)
    return Listing(splits, checked_names(list(spellings.values()), root), findings)


def _coco_files(root: Path) -> dict[Path, bytes]:
    """Each with its first and last bytes."""
    parts = [root, *split_folders(root).values()]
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


def _by_split(root: Path, findings: list[Finding]) -> dict[str, Path]:
    groups: dict[str, list[Path]] = {}
    for path in _coco_files(root):
        groups.setdefault(_split_of(path.relative_to(root)), []).append(path)
    if len(groups) > 1:
        problem = "is left out, since its name has no train, val or test in it"
        findings += [Finding("warning", path, problem) for path in groups.pop(UNSPLIT, [])]
    for split, paths in groups.items():
        if len(paths) > 1:
            names = first_few([shorten(path, root) for path in paths])
            problem = f"has several {split or 'COCO'} files: {names}"
            raise InputError(
                problem, source=root, hint="Keep one for each split, with the split in its name."
            )
    return {split: groups[split][0] for split in (UNSPLIT, *SPLIT_NAMES.values()) if split in groups}


def _split_of(path: Path) -> str:
    words = re.findall("[a-z]+", str(path).lower().replace("trainval", "train"))
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), UNSPLIT)


def _entries(
    images: list[tuple[str, Annotations]], split: str, files: list[Path], root: Path, findings: list[Finding]
) -> list[Entry]:
    every = FileIndex(files)
    own = FileIndex(path for path in files if _split_of(path.parent.relative_to(root)) == split)
    found: dict[str, Entry] = {}
    for file_name, annotations in images:
        # A missing val/1.jpg must not be taken for train/1.jpg.
        at_home = split and own and _split_of(Path(file_name).parent) in (split, UNSPLIT)
        matches = (own if at_home else every).find(file_name)
        if len(matches) != 1:
            problem = f"{file_name!r} names {'several images' if matches else 'no image'} in {root}"
            findings.append(Finding("error", annotations.path, problem))
            continue
        (image,) = matches
        name = image.stem if image.stem not in found else image.relative_to(root).as_posix()
        if any(found[taken].image == image for taken in (image.stem, name) if taken in found):
            findings.append(Finding("error", annotations.path, f"lists the image {file_name!r} twice"))
            continue
        found[name] = Entry(name, image, annotations)
    return list(found.values())
