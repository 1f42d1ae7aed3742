"""KITTI-360's accumulated windows, in the folders of its first release or of the current one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from surefoot.data._io.folders import find_file, subfolders, walk
from surefoot.data._report import Finding, first_few
from surefoot.data._splits import hold_out, listed_names
from surefoot.data.points.labels import published_classes
from surefoot.data.points.layouts.frames import folder_at
from surefoot.data.points.layouts.kitti360_cameras import drive_photos
from surefoot.data.points.scenes import Listing, Scene
from surefoot.errors import InputError

LAYOUT = "data_3d_semantics/ (PLY windows) and, for images, calibration/, data_poses/ and data_2d_raw/"
FOLDER_NAMES = frozenset({"data_3d_semantics", "data_2d_raw", "data_3d_raw", "data_poses", "calibration"})
TABLE = published_classes(
    {
        "road": ((7,), (128, 64, 128)),
        "sidewalk": ((8,), (244, 35, 232)),
        "building": ((11, 34), (70, 70, 70)),
        "wall": ((12,), (102, 102, 156)),
        "fence": ((13, 35), (190, 153, 153)),
        "pole": ((17, 37), (153, 153, 153)),
        "traffic light": ((19,), (250, 170, 30)),
        "traffic sign": ((20,), (220, 220, 0)),
        "vegetation": ((21,), (107, 142, 35)),
        "terrain": ((22,), (152, 251, 152)),
        "person": ((24,), (220, 20, 60)),
        "car": ((26,), (0, 0, 142)),
        "truck": ((27,), (0, 0, 70)),
        "motorcycle": ((32,), (0, 0, 230)),
        "bicycle": ((33,), (119, 11, 32)),
    },
    (*range(45), -1),
)

_WINDOWS = "data_3d_semantics"
_TEST_DRIVES = ("0008", "0018")
_DRIVE = re.compile(r"\w*drive_([0-9]{4})_sync")
_LISTED = re.compile(r"drive_([0-9]{4})_sync[/\\]+(?:static[/\\]+)?([^/\\]+?)(?:\.ply)?$")
_LIST = "2013_05_28_drive_{}.txt"


def recognise(root: Path, *, named: bool) -> bool:
    folders = subfolders(root).keys()
    return _WINDOWS in folders or {"calibration", "data_poses"} <= folders


def read(root: Path) -> Listing:
    listing, windows = Listing(root, TABLE), dict[str, Scene]()
    for number, drive, part in _drives(root):
        static = folder_at(drive, "static")
        for path in walk(static, (".ply",), recursive=False) if static else ():
            scene = Scene(f"{number}_{path.stem}", path)
            if part.startswith("test") or (part == _WINDOWS and number in _TEST_DRIVES):
                listing.unlabelled.append(scene)
            elif windows.setdefault(scene.name.lower(), scene) is not scene:
                problem = f"is also in {windows[scene.name.lower()].cloud.parent}"
                raise InputError(problem, source=path, hint="Keep one release of the windows.")
    if not windows and not listing.unlabelled:
        hint = f"Download the accumulated point clouds, which unpack as {_WINDOWS}/train/DRIVE/static/*.ply."
        listing.findings.append(Finding("error", root, "is KITTI-360 without its 3D windows", hint))
    if windows:
        _divide(listing, windows)
    return listing


def with_photos(
    root: Path, scenes: Sequence[Scene], cameras: Sequence[int] | None, findings: list[Finding]
) -> list[Scene]:
    drives = dict.fromkeys(scene.cloud.parents[1].name for scene in scenes)
    photos = {drive: drive_photos(root, drive, cameras or (0,), findings) for drive in drives}
    return [replace(scene, photos=photos[scene.cloud.parents[1].name]) for scene in scenes]


def result_file(folder: Path, scene: Scene) -> tuple[Path, type[np.integer]]:
    """Where the benchmark wants a window's labels, and their type."""
    return folder / "predictions" / f"{scene.name}.npy", np.uint8


def _drives(root: Path) -> Iterator[tuple[str, Path, str]]:
    """Each drive's number and folder, and the name of the folder that it is in."""
    if top := folder_at(root, _WINDOWS):
        for part, parent in {_WINDOWS: top, **subfolders(top)}.items():
            for name, drive in subfolders(parent).items():
                if match := _DRIVE.fullmatch(name):
                    yield match[1], drive, part


def _divide(listing: Listing, windows: dict[str, Scene]) -> None:
    root, rest = listing.root, dict(windows)
    folders = list(filter(None, (folder_at(root, _WINDOWS, "train"), folder_at(root, _WINDOWS), root)))
    for split in ("val", "train"):
        if path := next(filter(None, (find_file(one, _LIST.format(split)) for one in folders)), None):
            names = _listed_windows(path)
            if missing := [name for name in names if name not in windows]:
                problem = f"{len(missing):,} listed windows are not there: {first_few(missing, 3)}"
                listing.findings.append(Finding("warning", path, problem))
            if shared := [name for name in names if name in windows and rest.pop(name, None) is None]:
                listing.findings.append(Finding("warning", path, f"also in val: {first_few(shared, 3)}"))
            listing.splits[split] = tuple(windows[name] for name in names if name in windows)
    if not listing.splits:
        hint = (
            f"The official ones are {_LIST.format('train')} and {_LIST.format('val')}, in {_WINDOWS}/train."
        )
        listing.splits, note = hold_out(list(rest.values()), root, noun="windows", hint=hint)
        listing.findings.append(note)
    elif "train" not in listing.splits:
        listing.splits["train"] = tuple(rest.values())
    elif rest:
        listing.unlabelled += rest.values()
        problem = f"windows in no list are left out: {first_few(list(rest), 3)}"
        listing.findings.append(Finding("warning", root, problem))


def _listed_windows(path: Path) -> list[str]:
    """By drive and name, since the lists of one release do not have the other's folders."""
    names = []
    for line in listed_names(path):
        if not (match := _LISTED.search(line.text.lower())):
            raise line.error(
                f"{line.text[:60]!r} is not a window", "Each line ends in DRIVE/static/NAME.ply."
            )
        names.append(f"{match[1]}_{match[2]}")
    return list(dict.fromkeys(names))
