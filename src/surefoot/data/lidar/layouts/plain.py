"""A plain folder of clouds, each with a text file of boxes."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from surefoot.data._io.clouds.files import CLOUD_SUFFIXES
from surefoot.data._io.folders import comparable, first_folder, walk
from surefoot.data._report import Finding
from surefoot.data._splits import LIST_FOLDERS, split_folders
from surefoot.data.lidar.layouts.listing import NOT_LABELS, Entry, Listing

CLOUD_FOLDERS = (
    *("points", "clouds", "pointclouds", "point_clouds", "point_cloud", "pointcloud"),
    *("lidar", "scans", "velodyne", "pcd", "ply"),
)
_LABEL_FOLDERS = ("labels", "label", "boxes", "annotations")
_FILES_JUDGED = 1000

LAYOUT = "points/ (.bin, .npy, .ply, .pcd) and labels/ (.txt), either flat or with splits (train/points/)"
FOLDER_NAMES = frozenset({*CLOUD_FOLDERS, *_LABEL_FOLDERS, *LIST_FOLDERS})


class _Part(NamedTuple):
    """Only a folder that is named for clouds is searched below its top, which `nested` says."""

    split: str
    clouds: Path
    labels: Path | None
    nested: bool


def recognise(root: Path, *, named: bool) -> bool:
    for part in _parts(root):
        stems = _first_stems(part.clouds, CLOUD_SUFFIXES, part.nested)
        if not (stems and part.labels):
            continue
        if (named and part.labels != part.clouds) or stems & _first_stems(
            part.labels, (".txt",), part.nested
        ):
            return True
    return False


def read(root: Path) -> Listing:
    listing = Listing(root)
    for split, cloud_folder, label_folder, nested in _parts(root):
        clouds = listing.files(cloud_folder, CLOUD_SUFFIXES, nested=nested)
        labels = listing.files(label_folder, (".txt",), nested=nested, of=clouds)
        if labels:
            pairs = [(clouds[key], labels[key]) for key in listing.pair(clouds, labels)]
            listing.splits[split] = tuple(
                Entry(cloud.relative_to(cloud_folder).with_suffix("").as_posix(), cloud, label)
                for cloud, label in pairs
            )
        elif split == "test":
            listing.unlabelled = len(clouds)
        elif clouds:
            problem = f"none of its {len(clouds):,} clouds has a label file, so they are left out"
            listing.findings.append(Finding("warning", cloud_folder, problem))
    listing.settle_splits(("train", "val", "test"))
    return listing


def _parts(root: Path) -> Iterator[_Part]:
    """For `points`, `points/train` or `train/points`, and for clouds that lie beside their labels."""
    whole = _part("train", root)
    if whole.nested and whole.labels and (splits := split_folders(whole.clouds)):
        beside = split_folders(whole.labels)
        yield from (_Part(split, folder, beside.get(split), True) for split, folder in splits.items())
    elif not whole.nested and (splits := split_folders(root)):
        yield from (_part(split, folder) for split, folder in splits.items())
    else:
        yield whole


def _part(split: str, folder: Path) -> _Part:
    clouds = first_folder(folder, CLOUD_FOLDERS)
    return _Part(
        split, clouds or folder, first_folder(folder, _LABEL_FOLDERS) or clouds or folder, bool(clouds)
    )


def _first_stems(folder: Path, suffixes: tuple[str, ...], nested: bool) -> set[str]:
    files = islice(walk(folder, suffixes, recursive=nested), _FILES_JUDGED)
    return {comparable(path.stem) for path in files if path.name.lower() not in NOT_LABELS}
