"""KITTI-360's two perspective cameras, 0 and 1, and its two fisheyes, 2 and 3."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from surefoot.data._io.folders import find_file
from surefoot.data._io.images import IMAGE_SUFFIXES
from surefoot.data._report import Finding
from surefoot.data.points.layouts.frames import folder_at, numbered_files
from surefoot.data.points.matrices import KeyedFile, read_poses
from surefoot.data.points.scenes import Lens, Photo
from surefoot.errors import InputError

_IMAGE_FOLDERS = {0: "data_rect", 1: "data_rect", 2: "data_rgb", 3: "data_rgb"}
_FISHEYE_KEYS = ("gamma1", "gamma2", "u0", "v0", "xi", "k1", "k2")
_AS_DOWNLOADED = "Use the calibration folder as KITTI-360 publishes it."


def drive_photos(root: Path, drive: str, cameras: Sequence[int], findings: list[Finding]) -> list[Photo]:
    """The images that have a pose, in the order of their frames. The car has none while it stands still."""
    photos, poses = [], None
    for camera in dict.fromkeys(cameras):
        if camera not in _IMAGE_FOLDERS:
            hint = "0 and 1 are its perspective cameras, and 2 and 3 its fisheyes."
            raise InputError(f"KITTI-360 has no camera {camera}", argument="cameras", hint=hint)
        place = ("data_2d_raw", drive, f"image_{camera:02d}", _IMAGE_FOLDERS[camera])
        if not (images := numbered_files(folder_at(root, *place), IMAGE_SUFFIXES)):
            findings.append(Finding("warning", root.joinpath(*place), "has no images"))
            continue
        poses = poses or _car_poses(root, drive)
        lens, to_car = read_camera(root, camera)
        posed = [Photo(path, lens, poses[at] @ to_car, at) for at, path in images.items() if at in poses]
        if not posed:
            findings.append(Finding("warning", root.joinpath(*place), "none of its images has a pose"))
        photos += posed
    return sorted(photos, key=lambda photo: photo.frame or 0)


def read_camera(root: Path, camera: int) -> tuple[Lens, np.ndarray]:
    """The lens, and the pose on the car of the camera that its images were rectified to."""
    to_car = _calibration(root, "calib_cam_to_pose.txt").pose(f"image_{camera:02d}")
    if _IMAGE_FOLDERS[camera] == "data_rect":
        file = _calibration(root, "perspective.txt")
        # The projection's last column is the baseline, which `to_car` holds already.
        lens = file.projection(f"P_rect_{camera:02d}")[0]
        width, height = file.values(f"S_rect_{camera:02d}", 2)
        to_car = to_car @ np.linalg.inv(file.rotation(f"R_rect_{camera:02d}"))
    else:
        file = _calibration(root, f"image_{camera:02d}.yaml")
        width, height, *values = (
            file.values(key, 1)[0] for key in ("image_width", "image_height", *_FISHEYE_KEYS)
        )
        if min(values[:2]) <= 0 or values[4] < 0:
            raise file.line("gamma1").error("gamma1, gamma2 and xi must be positive", _AS_DOWNLOADED)
        lens = Lens("fisheye", tuple(values))
    return lens._replace(size=(round(height), round(width))), to_car


def _car_poses(root: Path, drive: str) -> dict[int, np.ndarray]:
    folder = folder_at(root, "data_poses", drive)
    if folder and (path := find_file(folder, "poses.txt")):
        return read_poses(path, numbered=True)
    if folder and (path := find_file(folder, "cam0_to_world.txt")):
        to_camera = np.linalg.inv(read_camera(root, 0)[1])
        return {frame: pose @ to_camera for frame, pose in read_poses(path, numbered=True).items()}
    hint = "Download the vehicle poses, or train sparse_unet, which needs no images."
    raise InputError("has no poses.txt or cam0_to_world.txt", source=root / "data_poses" / drive, hint=hint)


def _calibration(root: Path, name: str) -> KeyedFile:
    folder = folder_at(root, "calibration")
    if not (folder and (path := find_file(folder, name))):
        raise InputError("is missing", source=root / "calibration" / name, hint=_AS_DOWNLOADED)
    return KeyedFile(path, _AS_DOWNLOADED)
