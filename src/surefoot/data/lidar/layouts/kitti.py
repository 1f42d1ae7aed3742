"""KITTI's object set as it is downloaded, and any dataset laid out like it."""

from pathlib import Path
from typing import NamedTuple

from surefoot.data._io.clouds.files import CLOUD_SUFFIXES
from surefoot.data._io.folders import subfolders
from surefoot.data._io.images import IMAGE_SUFFIXES
from surefoot.data._report import Finding, first_few
from surefoot.data._splits import LIST_FOLDERS, SPLIT_NAMES, split_folders
from surefoot.data.lidar.layouts.listing import Entry, Listing
from surefoot.errors import InputError

SCAN_FOLDERS = ("velodyne", "velodyne_reduced")
LAYOUT = "training/ with velodyne/, label_2/ and calib/"
FOLDER_NAMES = frozenset({*SCAN_FOLDERS, "label_2", "calib", "image_2", *LIST_FOLDERS})

# Each archive's name, for those who unpack it into a folder of its own.
_ARCHIVE = "data_object_"

Folders = dict[str, Path]


class Files(NamedTuple):
    """Those of one split, each by its name. A full scan is passed over if it has a reduced one."""

    clouds: dict[str, Path]
    calibrations: dict[str, Path]
    images: dict[str, Path]
    passed_over: dict[str, Path]


def recognise(root: Path, *, named: bool) -> bool:
    for folders in find_splits(root).values():
        has_scans = bool(folders.keys() & SCAN_FOLDERS)
        if "label_2" in folders or (has_scans and (named or "calib" in folders)):
            return True
    return False


def find_splits(root: Path) -> dict[str, Folders]:
    """The folders of each split, by lower-case name."""
    inner = subfolders(root)
    if inner.keys() & {*SCAN_FOLDERS, "label_2"}:
        return {} if root.name.lower() in SPLIT_NAMES else {"train": inner}  # a split's root is above it
    splits: dict[str, Folders] = {}
    for parent in [*(path for name, path in inner.items() if name.startswith(_ARCHIVE)), root]:
        for split, folder in split_folders(parent).items():
            splits.setdefault(split, {}).update(subfolders(folder))
    return splits


def folders_beside(scans: Path) -> Folders:
    """The folders of the split whose scans are in `scans`."""
    for root in scans.parents[1:3][::-1]:
        try:
            splits = find_splits(root)
        except InputError:  # a folder that cannot be listed is not the root
            continue
        if found := next((folders for folders in splits.values() if scans in folders.values()), None):
            return found
    return subfolders(scans.parent)


def find_files(folders: Folders, listing: Listing) -> Files:
    """A reduced scan is preferred: it holds the points that are used, and is a sixth of the size."""
    full, reduced = (listing.files(folders.get(name), CLOUD_SUFFIXES) for name in SCAN_FOLDERS)
    return Files(
        dict(sorted((full | reduced).items())),
        listing.files(folders.get("calib"), (".txt",)),
        listing.files(folders.get("image_2"), IMAGE_SUFFIXES),
        {key: path for key, path in full.items() if key in reduced},
    )


def read(root: Path) -> Listing:
    listing, splits = Listing(root), find_splits(root)
    for split, folders in splits.items():
        if split == "test" and len(splits) > 1 and not Listing(root).files(folders.get("label_2"), (".txt",)):
            listing.unlabelled = len(find_files(folders, Listing(root)).clouds)
        else:
            _require_folders(folders, root)
            listing.splits[split] = _entries(folders, listing)
    # ImageSets/test.txt numbers the frames of testing/, and the same numbers are in training/.
    listing.settle_splits(("train", "val"))
    return listing


def _require_folders(folders: Folders, root: Path) -> None:
    present = folders.keys() | ({"velodyne"} if "velodyne_reduced" in folders else set())
    if missing := [name for name in ("velodyne", "label_2", "calib") if name not in present]:
        archives = " and ".join(f"{_ARCHIVE}{name}.zip" for name in missing)
        where = next(iter(folders.values())).parent if folders else root
        problem = f"has no {' or '.join(missing)} folder"
        raise InputError(problem, source=where, hint=f"For KITTI, unpack {archives} in {root}.")


def _entries(folders: Folders, listing: Listing) -> tuple[Entry, ...]:
    clouds, calibrations, images, passed_over = find_files(folders, listing)
    labels = listing.files(folders["label_2"], (".txt",), of=clouds)
    entries = []
    for key in listing.pair(clouds, labels):
        if key not in calibrations:
            hint = f"Add {clouds[key].stem}.txt to {folders['calib']}."
            listing.findings.append(Finding("error", clouds[key], "has no calibration file", hint))
        others = calibrations.get(key), images.get(key), passed_over.get(key)
        entries.append(Entry(clouds[key].stem, clouds[key], labels[key], *others))
    if bare := [entry.name for entry in entries if not entry.image]:
        problem = f"frames have no image in image_2, so the camera's view is estimated: {first_few(bare, 3)}"
        hint = "That is enough to train on. 2D scores can differ slightly, and no boxes are drawn on images."
        listing.findings.append(Finding("warning", folders["label_2"].parent, problem, hint))
    return tuple(entries)
