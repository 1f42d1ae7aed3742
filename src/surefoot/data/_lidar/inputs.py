"""Finding the scans to predict on, with their cameras."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from surefoot._files import user_path
from surefoot.data._clouds import CLOUD_FOLDERS, Given, by_path, dataset_around, listed_samples
from surefoot.data._formats import clouds as plain
from surefoot.data._formats import kitti
from surefoot.data._io.clouds import CLOUD_SUFFIXES, require_cloud
from surefoot.data._io.folders import comparable, first_folder, subfolders, walk
from surefoot.data._io.images import verify_image
from surefoot.data._lidar.camera import read_calibration
from surefoot.data._lidar.dataset import Frame, points_of
from surefoot.data._lidar.listing import Listing
from surefoot.data._registry import Format, formats, read_format
from surefoot.errors import InputError


def find_frames(paths: Iterable[Path]) -> list[Frame]:
    """Frames without boxes and with distinct names, from clouds, folders and plugins' datasets.

    One in KITTI's layout gets its camera and image.
    """
    clouds: dict[Path, None] = {}
    listed: dict[Frame, None] = {}
    beside, read = cache(_files_beside), cache(_read)
    # These two are searched without their `read`, which needs labels.
    known = {name: one for name, one in formats("lidar").items() if one.read not in (kitti.read, plain.read)}
    for path in paths:
        given = Path(os.path.normpath(user_path(path).absolute()))
        if not given.exists():
            raise InputError("does not exist", source=given)
        root, format = dataset_around(given, known) or (given, None)
        if format and (samples := read(format, root).get(given)):
            listed |= dict.fromkeys(samples)
        else:
            clouds |= dict.fromkeys(_clouds(given))
    frames = [_frame(*pair, beside) for pair in zip(_distinct_names(list(clouds)), clouds, strict=True)]
    frames += listed
    named: dict[str, Frame] = {}
    for frame in frames if listed else ():
        if (other := named.setdefault(comparable(frame.name), frame)) is not frame:
            hint = "Predict on them one at a time, each with its own --out."
            raise InputError(
                f"its result would replace that of {other.source}", source=frame.source, hint=hint
            )
    return frames


def _read(format: Format, root: Path) -> dict[Path, list[Frame]]:
    samples = listed_samples(read_format(format, root), root)
    return by_path([Frame(name, at, read=partial(_read_points, given)) for name, at, given in samples], root)


def _read_points(given: Given) -> np.ndarray:
    with given.open() as sample:
        return points_of(sample)


def _distinct_names(clouds: Sequence[Path]) -> list[str]:
    """Stems, unless it takes folders, or even extensions, to tell the clouds apart."""
    common = os.path.commonpath([cloud.parent for cloud in clouds] or [Path()])
    whole = [cloud.relative_to(common) for cloud in clouds]
    for names in ([path.stem for path in whole], [path.with_suffix("").as_posix() for path in whole]):
        if len(set(map(comparable, names))) == len(clouds):
            return names
    return [path.as_posix() for path in whole]


def _clouds(path: Path) -> list[Path]:
    if not path.is_dir():
        require_cloud(path)
        return [path]
    if clouds := list(walk(path, CLOUD_SUFFIXES, recursive=False)):
        return clouds
    splits = (
        [subfolders(path)] if first_folder(path, kitti.SCAN_FOLDERS) else kitti.find_splits(path).values()
    )
    scans = [files for folders in splits if (files := kitti.find_files(folders, Listing(path)).clouds)]
    if len(scans) > 1:
        example = next(iter(scans[-1].values())).parents[1]
        raise InputError(
            "holds the scans of several splits", source=path, hint=f"Give one, such as {example}."
        )
    folder = first_folder(path, CLOUD_FOLDERS) or path
    if clouds := list(scans[0].values() if scans else walk(folder, CLOUD_SUFFIXES, recursive=True)):
        return clouds
    raise InputError(f"holds no point cloud ({', '.join(CLOUD_SUFFIXES)})", source=path)


def _files_beside(folder: Path) -> kitti.SplitFiles | None:
    if folder.name.lower() not in kitti.SCAN_FOLDERS:
        return None
    return kitti.find_files(kitti.folders_beside(folder), Listing(folder))


def _frame(name: str, cloud: Path, beside: Callable[[Path], kitti.SplitFiles | None]) -> Frame:
    files, key = beside(cloud.parent), comparable(cloud.stem)
    if not (files and files.calibrations):
        return Frame(name, cloud)
    if key not in files.calibrations:
        folder = next(iter(files.calibrations.values())).parent
        raise InputError("has no calibration file", source=cloud, hint=f"Add {cloud.stem}.txt to {folder}.")
    image = files.images.get(key)
    frame = Frame(name, cloud, read_calibration(files.calibrations[key]), image)
    return frame.sized(verify_image(image).size if image else ())
