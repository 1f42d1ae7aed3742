"""nuScenes as it is downloaded: a folder of tables for each version, beside samples/ and sweeps/."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from surefoot._files import cache_folder
from surefoot.data._io.cache import ArrayCache
from surefoot.data._io.folders import stamp
from surefoot.data._io.text import reading
from surefoot.data._lidar.dataset import OTHER, LidarDataset
from surefoot.data._lidar.nuscenes import CATEGORIES, CLASSES, READING, Download, KeyFrame, Tables, strings
from surefoot.data._registry import register_format
from surefoot.data._report import Findings, first_few
from surefoot.data._samples import digest_of
from surefoot.errors import InputError

_TRAINVAL, _MINI, _TEST = _VERSIONS = "v1.0-trainval", "v1.0-mini", "v1.0-test"
_KEY_FRAMES, _SWEEPS = "samples/LIDAR_TOP", "sweeps/LIDAR_TOP"
_UNPACK = f"Unpack the archives of the blobs beside it, so that the scans are in {_KEY_FRAMES}."
_TABLES = (
    *("attribute", "calibrated_sensor", "category", "ego_pose", "instance"),
    *("sample", "sample_annotation", "sample_data", "scene", "sensor"),
)
# The official val splits, as runs of scene numbers. The other scenes are train.
_VAL = {
    _TRAINVAL: "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 "
    "632-638 770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073",
    _MINI: "103 916",
}
_COUNTS = dict(zip(CLASSES, (2, 3, 7, 4, 6, 2, 6, 6, 2, 2), strict=True))
# Those that the published detectors share.
_DEFAULTS = {
    "point_range": (-51.2, -51.2, -5, 51.2, 51.2, 3),
    "features": READING.features,
    "epochs": 20,
    "class_balanced_sampling": True,
    "ground_truth_sampling": tuple(_COUNTS.values()),
    "vertical_flip": True,
    "max_rotation": 0.3925,
    "max_detections": 500,
}


class _NuScenes(LidarDataset):
    _misplaced_hint = "Check that the tables belong to these scans."
    _sampling_counts, _has_manifest = _COUNTS, True


def versions_in(folder: Path) -> list[Path]:
    """The folders of tables that it holds, or that it is."""
    inner = [folder / name for name in _VERSIONS]
    found = [one for one in inner if os.path.isfile(one / "sample_data.json")]  # noqa: PTH113 (it never raises)
    is_one = not found and folder.name in _VERSIONS and os.path.isfile(folder / "sample_data.json")  # noqa: PTH113
    return [folder] if is_one else found


def val_scenes(version: str) -> set[str]:
    runs = [list(map(int, run.split("-"))) for run in _VAL.get(version, "").split()]
    return {f"scene-{number:04}" for run in runs for number in range(run[0], run[-1] + 1)}


def read(root: Path) -> LidarDataset:
    folder, *others = versions_in(root)
    if folder.name == _TEST:
        hint = f"Give it to `surefoot predict`. Training and scoring need {_TRAINVAL} or {_MINI}."
        raise InputError("is nuScenes' test set, which has no labels", source=folder, hint=hint)
    findings = Findings()
    if root / _MINI in others:
        findings.warn(root, f"{folder.name} is read, and not {_MINI}", f"For that, give {root / _MINI}.")
    splits = _splits(folder, findings)
    if not any(splits.values()):
        raise InputError("none of the scans that it lists is there", source=folder, hint=_UNPACK)
    dataset = _NuScenes({name: part for name, part in splits.items() if part}, [*CLASSES], defaults=_DEFAULTS)
    dataset._findings = findings
    return dataset


class Downloads:
    """Finds the frames to predict on. Each version is opened once, however many of its scans are named."""

    def __init__(self) -> None:
        self._by_file = cache(_by_file)

    def frames_at(self, given: Path) -> Sequence[KeyFrame]:
        """None if `given` is no part of a download. Of a version with labels, they are the val split's."""
        if given.match(_KEY_FRAMES):
            return [*self._by_file(given.parents[1]).values()]
        if given.parent.match(_KEY_FRAMES):
            return [*filter(None, [self._by_file(given.parents[2]).get(given)])]
        if not (versions := versions_in(given)):
            return []
        if len(versions) > 1:
            problem = f"holds {first_few([folder.name for folder in versions])}"
            raise InputError(problem, source=given, hint=f"Give one, such as {versions[-1]}.")
        split = "test" if versions[0].name == _TEST else "val"
        if not (frames := _splits(versions[0], Findings())[split]):
            raise InputError(
                f"none of the scans of its {split} split is there", source=versions[0], hint=_UNPACK
            )
        return frames


def _by_file(root: Path) -> dict[Path, KeyFrame]:
    parts = (part for folder in versions_in(root) for part in _splits(folder, Findings()).values())
    return {frame.source: frame for part in parts for frame in part}


def _splits(folder: Path, findings: Findings) -> dict[str, list[KeyFrame]]:
    """A scene that has none of its key frames is in an archive that was not downloaded."""
    root, tables = folder.parent, _tables(folder)
    files, scenes, val = strings(tables.files), strings(tables.scenes), val_scenes(folder.name)
    present: set[str] = set()
    for inner in {file.rpartition("/")[0] for file in files}:
        with reading(root / inner), suppress(FileNotFoundError):
            present.update(f"{inner}/{name}" for name in os.listdir(root / inner))  # noqa: PTH208 (it is quicker)
    missing = {scan for scan, file in enumerate(files) if file not in present}
    download = Download(root, tables, missing, (root / _SWEEPS).is_dir())
    scans, starts = tables.scans.tolist(), tables.starts.tolist()
    downloaded = {scene for scene, scan in zip(scenes, scans, strict=True) if scan not in missing}
    if absent := sorted(set(scenes) - downloaded):
        problem = f"{len(absent):,} of {len(set(scenes)):,} scenes have no scans, and are left out:"
        findings.warn_of(
            absent, root / _KEY_FRAMES, problem, "Download all the blobs to compare with papers."
        )

    numbers = np.array([*([*CLASSES].index(name) if name else OTHER for name in CATEGORIES.values()), OTHER])
    # The benchmark does not score an object that no sensor saw.
    labels = np.where(tables.points.any(1), numbers[tables.categories], OTHER)
    context = digest_of(tables.times, tables.poses, tables.previous, tables.boxes, download.has_sweeps)
    label_file = folder / "sample_annotation.json"
    rest = "test" if folder.name == _TEST else "train"
    splits: dict[str, list[KeyFrame]] = {rest: [], "val": []}
    for row, (scene, scan) in enumerate(zip(scenes, scans, strict=True)):
        if scene in downloaded:
            own, source = slice(starts[row], starts[row + 1]), root / files[scan]
            frame = KeyFrame(source.name.removesuffix(".pcd.bin"), source, download=download, row=row)
            frame.boxes, frame.labels = tables.boxes[own], labels[own]
            frame.label_file, frame.context = label_file, context
            splits["val" if scene in val else rest].append(frame)
    return splits


def _tables(folder: Path) -> Tables:
    """From the cache, unless a table has changed."""

    def parsed() -> Tables:
        from surefoot.data._lidar.nuscenes_json import parse  # Only a cache miss needs its imports.

        return parse(folder)

    kept = ArrayCache(cache_folder() / "checks", "checks", "nuscenes v1", alone=True)
    return Tables(*kept.load([str(folder), stamp(*(folder / f"{name}.json" for name in _TABLES))], parsed))


register_format(
    "nuscenes",
    task="lidar",
    recognise=lambda root: bool(versions_in(root)),
    read=read,
    layout=f"{_TRAINVAL}/ or {_MINI}/, with {_KEY_FRAMES}/ and {_SWEEPS}/",
    folders=("samples", "sweeps", "maps", "lidar_top"),
    parts={
        f"tables, as {_TRAINVAL}/sample_data.json": r"(^|/)v1\.0-(trainval|mini|test)/sample_data\.json$",
        f"scans, as {_KEY_FRAMES}/NAME.pcd.bin": r"(^|/)samples/lidar_top/[^/]+\.pcd\.bin$",
    },
    priority=-9,
)
