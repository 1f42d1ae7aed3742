"""YOLO's oriented boxes, as Ultralytics and Roboflow lay them out."""

from functools import partial
from itertools import chain
from pathlib import Path

from surefoot.data._classes import read_class_names
from surefoot.data._io.folders import find_file, first_folder
from surefoot.data._locate import CLASS_LIST
from surefoot.data._report import Finding
from surefoot.data.rotated.annotations import Listing
from surefoot.data.rotated.label_files import read_yolo
from surefoot.data.rotated.layouts.label_folders import IMAGE_FOLDERS, Pairing, Part, find_parts, holds_dota
from surefoot.data.rotated.layouts.splitting import settle_splits
from surefoot.data.rotated.layouts.yolo_yaml import read_description

LAYOUT = "images/ and labels/ of oriented boxes, either flat or with splits, and data.yaml"
FOLDER_NAMES = frozenset({*IMAGE_FOLDERS, "labels"})


def recognise(root: Path, *, named: bool) -> bool:
    return any(
        labels and (named or holds_dota(labels) is False) for _, _, labels in find_parts(root, _labels_in)
    )


def read(root: Path) -> Listing:
    classes, sources, findings = read_description(root)
    parts = find_parts(root, _labels_in)
    folders = [root, *filter(None, [_labels_in(root), *(part.labels for part in parts)])]
    if not classes and (listed := next(filter(None, (find_file(one, CLASS_LIST) for one in folders)), None)):
        classes = read_class_names(listed)

    lists = sources if any(path.is_file() for path in chain(*sources.values())) else None
    if sources and not lists:
        parts = [
            Part(split, [path], _labels_of(path, root)) for split, paths in sources.items() for path in paths
        ]
    pairing = Pairing(root, partial(read_yolo, classes=classes), optional=True, findings=findings)
    for part in parts:
        pairing.add(part)
    splits = settle_splits(pairing.splits, root, findings, lists)
    if not classes:
        names = {name for entry in chain(*splits.values()) for name in entry.annotations.names}
        classes = tuple(map(str, range(max(map(int, names), default=0) + 1)))
        hint = f"Name them under `names:` in data.yaml, or one a line in {CLASS_LIST}."
        findings.append(
            Finding("warning", root, "the classes have no names, so they go by their numbers", hint)
        )
    return Listing(splits, classes, findings)


def _labels_in(folder: Path) -> Path | None:
    return first_folder(folder, ["labels"])


def _labels_of(images: Path, root: Path) -> Path | None:
    """The folder whose path has `labels` where that of `images` has `images`."""
    for folder in (images, *images.parents):
        if root in (folder, *folder.parents) and (labels := _labels_in(folder)):
            labels = labels.joinpath(*images.relative_to(folder).parts[1:])
            return labels if labels.is_dir() else None
    return None
