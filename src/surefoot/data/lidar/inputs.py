"""Finding the scans to predict on, with their cameras."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from surefoot._files import user_path
from surefoot.data._io.clouds.files import CLOUD_SUFFIXES
from surefoot.data._io.folders import comparable, first_folder, subfolders, walk
from surefoot.data._io.images import verify_image
from surefoot.data.lidar.calibration import read_calibration
from surefoot.data.lidar.dataset import Frame
from surefoot.data.lidar.layouts import kitti
from surefoot.data.lidar.layouts.listing import Listing
from surefoot.data.lidar.layouts.plain import CLOUD_FOLDERS
from surefoot.data.lidar.scan import sized
from surefoot.errors import InputError


def find_frames(paths: Iterable[Path]) -> list[Frame]:
    """Frames without boxes, from clouds and folders. One in KITTI's layout gets its camera and image."""
    clouds = dict.fromkeys(cloud for path in paths for cloud in _clouds(user_path(path).absolute()))
    beside = cache(_files_beside)
    return [_frame(cloud, beside) for cloud in clouds]


def _clouds(path: Path) -> list[Path]:
    if not path.is_dir():
        if not path.exists():
            raise InputError("does not exist", source=path)
        if path.suffix.lower() not in CLOUD_SUFFIXES:
            raise InputError(f"is not a point cloud ({', '.join(CLOUD_SUFFIXES)})", source=path)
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


def _files_beside(folder: Path) -> kitti.Files | None:
    if folder.name.lower() not in kitti.SCAN_FOLDERS:
        return None
    return kitti.find_files(kitti.folders_beside(folder), Listing(folder))


def _frame(cloud: Path, beside: Callable[[Path], kitti.Files | None]) -> Frame:
    files, key = beside(cloud.parent), comparable(cloud.stem)
    if not (files and files.calibrations):
        return Frame(cloud.stem, cloud)
    if key not in files.calibrations:
        folder = next(iter(files.calibrations.values())).parent
        raise InputError("has no calibration file", source=cloud, hint=f"Add {cloud.stem}.txt to {folder}.")
    image = files.images.get(key)
    frame = Frame(cloud.stem, cloud, read_calibration(files.calibrations[key]), image)
    return sized(frame, list(verify_image(image).size) if image else [])
