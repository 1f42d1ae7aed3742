"""A plain folder of labelled clouds, each with an optional file of cameras."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from surefoot.data._classes import read_class_names
from surefoot.data._io.clouds.files import CLOUD_SUFFIXES
from surefoot.data._io.folders import comparable, find_file, first_folder, walk
from surefoot.data._io.images import list_images
from surefoot.data._locate import CLASS_LIST
from surefoot.data._report import Finding, first_few
from surefoot.data._splits import FileIndex, find_lists, hold_out, listed_splits, split_folders
from surefoot.data.lidar.layouts.plain import CLOUD_FOLDERS
from surefoot.data.points.clouds import has_labels
from surefoot.data.points.labels import numbered_classes
from surefoot.data.points.layouts.camera_files import read_cameras
from surefoot.data.points.layouts.frames import folder_at
from surefoot.data.points.scenes import Listing, Scene
from surefoot.errors import InputError

LAYOUT = "classes.txt, clouds/ (.ply, .pcd, .npy with a label a point) and, for images, cameras/ and images/"
FOLDER_NAMES = frozenset({*CLOUD_FOLDERS, "cameras", "images", "labels"})


def recognise(root: Path, *, named: bool) -> bool:
    clouds, labels = first_folder(root, CLOUD_FOLDERS), folder_at(root, "labels")
    if not (clouds and any(walk(clouds, CLOUD_SUFFIXES, recursive=True))):
        return False
    if named or folder_at(root, "cameras"):
        return True
    has_boxes = any(any(walk(one, (".txt",), recursive=True)) for one in (labels, clouds) if one)
    return find_file(root, CLASS_LIST) is not None and not has_boxes


def read(root: Path) -> Listing:
    names, folder = find_file(root, CLASS_LIST), first_folder(root, CLOUD_FOLDERS)
    assert folder
    listing = Listing(root, numbered_classes(read_class_names(names) if names else ()))
    labels = _files(folder_at(root, "labels"), (".npy", ".label"))
    scenes = [
        Scene(path.relative_to(folder).with_suffix("").as_posix(), path, labels.get(key))
        for key, path in _files(folder, CLOUD_SUFFIXES).items()
    ]
    if not names:
        hint = "List the class names in it, one a line, for the labels 0, 1, 2 and so on."
        missing = Finding("error", root / CLASS_LIST, "is missing", hint)
        return replace(listing, unlabelled=scenes, findings=[missing])
    listing.splits = _splits(listing, folder, scenes)
    if (test := listing.splits.get("test")) and not has_labels(test[0]):
        del listing.splits["test"]
    used = {scene for part in listing.splits.values() for scene in part}
    listing.unlabelled = [scene for scene in scenes if scene not in used]
    return listing


def with_photos(
    root: Path, scenes: Sequence[Scene], cameras: Sequence[int] | None, findings: list[Finding]
) -> list[Scene]:
    if cameras:
        hint = "Leave it out: every image in a cameras file is used."
        raise InputError("a plain folder has no numbered cameras", argument="cameras", hint=hint)
    files, folder = _files(folder_at(root, "cameras"), (".txt",)), folder_at(root, "images")
    images = FileIndex(list_images(folder, recursive=True) if folder and files else ())
    posed = []
    for scene in scenes:
        path = files.get(comparable(scene.name))
        try:
            posed.append(replace(scene, photos=read_cameras(path, images, scene.name) if path else ()))
        except InputError as error:
            findings.append(Finding.of(path or root, error))
            posed.append(scene)
    return posed


def result_file(folder: Path, scene: Scene) -> tuple[Path, type[np.integer]]:
    return folder / "predictions" / f"{scene.name}.npy", np.int16


def _files(folder: Path | None, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """By the path under `folder`, without its suffix."""
    found: dict[str, Path] = {}
    for path in walk(folder, suffixes, recursive=True) if folder else ():
        key = comparable(path.relative_to(folder or "").with_suffix("").as_posix())
        if found.setdefault(key, path) is not path:
            problem = f"has the same name as {found[key].name}, so it is unclear which to use"
            raise InputError(problem, source=path, hint="Remove or rename one of them.")
    return found


def _splits(listing: Listing, clouds: Path, scenes: list[Scene]) -> dict[str, tuple[Scene, ...]]:
    root, findings = listing.root, listing.findings
    if folders := split_folders(clouds):
        if outside := [
            one.name for one in scenes if not any(map(one.cloud.is_relative_to, folders.values()))
        ]:
            findings.append(
                Finding("warning", clouds, f"clouds in no split are left out: {first_few(outside, 3)}")
            )
        return {
            split: tuple(scene for scene in scenes if scene.cloud.is_relative_to(folder))
            for split, folder in folders.items()
        }
    if lists := {split: [path] for split, path in find_lists(root).items()}:
        return listed_splits({scene.cloud: scene for scene in scenes}, lists, root, findings, "cloud")
    hint = "To choose them yourself, list their names in train.txt and val.txt."
    splits, note = hold_out(scenes, root, noun="clouds", hint=hint)
    findings.append(note)
    return splits
