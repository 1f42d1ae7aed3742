"""Generated datasets in KITTI-360's and SemanticKITTI's documented formats."""

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from surefoot._demo import points as synthetic
from surefoot._demo.points import photograph, scan
from surefoot.data._io.calibration import Lens

DRIVE, TEST_DRIVE = "2013_05_28_drive_0000_sync", "2013_05_28_drive_0008_sync"
PINHOLE = Lens("pinhole", (40.0, 41.0, 47.0, 14.0), (40, 96))
FISHEYE = Lens("fisheye", (44.0, 45.0, 27.0, 28.0, 1.6, 0.0, 0.0), (56, 56))
# For the yard's paving, lawn, building, car, tree and pole.
KITTI360_IDS, SEMANTICKITTI_IDS = np.array([7, 22, 34, 26, 21, 37]), np.array([60, 72, 50, 252, 70, 80])
FAR_AWAY = np.array([1100.0, -3700.0, 115.0])

_WINDOW = [(name, "<f4") for name in "xyz"] + [(name, "u1") for name in ("red", "green", "blue")]
_HELD_OUT = [("semantic", "<i4"), ("instance", "<i4"), ("visible", "u1"), ("confidence", "<f4")]
_PLY_TYPES = {"<f4": "float", "u1": "uchar", "<i4": "int"}


def motion(angles, place):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("xyz", angles).as_matrix(), place
    return pose


def row(values):
    return " ".join(f"{value:.9g}" for value in np.ravel(values))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1)


def write_window(path, points, ids=None):
    fields = _WINDOW + (_HELD_OUT if ids is not None else _HELD_OUT[2:3])
    records = np.zeros(len(points), fields)
    records["x"], records["y"], records["z"] = points.T
    if ids is not None:
        records["semantic"], records["instance"] = ids, 1000 * ids
        records["confidence"] = (1 + ids % 4) * (1 + np.arange(len(ids)) % 5) / 20
    properties = "".join(f"property {_PLY_TYPES[kind]} {name}\n" for name, kind in fields)
    write(
        path, f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    )
    path.write_bytes(path.read_bytes() + records.tobytes())


def kitti360(root):
    """Two training windows, of which the second has no images, one for val and one for test."""
    rng, rectify = np.random.default_rng(0), motion((0.1, -0.15, 0.2), 0)
    lenses = {0: PINHOLE, 1: PINHOLE, 2: FISHEYE}
    on_car = {
        one: synthetic.camera_pose(lens, (0.3, -0.6 * one, 0), one // 2) for one, lens in lenses.items()
    }
    unrectified = {one: pose @ rectify if one < 2 else pose for one, pose in on_car.items()}
    write(
        root / "calibration/calib_cam_to_pose.txt",
        "".join(f"image_0{one}: {row(pose[:3])} \n" for one, pose in unrectified.items()),
    )
    perspective = "calib_time: 17-Feb-2016 14:23:48\n"
    for one in (0, 1):
        perspective += f"S_rect_0{one}: 96.000000 40.000000\nR_rect_0{one}: {row(rectify[:3, :3])}\n"
        perspective += f"P_rect_0{one}: 40 0 47 {-24 * one} 0 41 14 0 0 0 1 0\n"
    write(root / "calibration/perspective.txt", perspective)
    write(
        root / "calibration/image_02.yaml",
        "%YAML:1.0\nmodel_type: MEI\ncamera_name: image_02\nimage_width: 56\nimage_height: 56\n"
        "mirror_parameters:\n   xi: 1.6e+00\ndistortion_parameters:\n   k1: 0.\n   k2: 0.\n   p1: 4e-04\n"
        "   p2: 4e-04\nprojection_parameters:\n   gamma1: 44\n   gamma2: 45\n   u0: 27\n   v0: 28\n",
    )
    poses, lists = {DRIVE: {}, TEST_DRIVE: {}}, {"train": "", "val": ""}
    for number, split in enumerate(("train", "train", "val", "test")):
        drive, first = TEST_DRIVE if split == "test" else DRIVE, 100 * number
        yard, shift = synthetic.build_yard(rng), FAR_AWAY + np.array([60 * number, 0, 0])
        points, labels = scan(yard, np.array([0, 0, 2.6]), 4000, rng)
        part = split.replace("val", "train")
        name = f"data_3d_semantics/{part}/{drive}/static/{first:010d}_{first + 99:010d}.ply"
        write_window(root / name, points + shift, None if split == "test" else KITTI360_IDS[labels])
        lists[split] = f"{lists.get(split, '')}{name}\n"
        for frame in (0, 2, 5, 11, 16, 21)[: (6, 0, 3, 1)[number]]:
            car = motion((0, 0, frame / 4), (frame / 30, 0, 2.4))
            poses[drive][first + frame] = motion((0, 0, 0), shift) @ car
            for one, lens in lenses.items():
                top = "data_2d_test" if split == "test" and one < 2 else "data_2d_raw"
                folder = root / f"{top}/{drive}/image_0{one}/data_{'rect' if one < 2 else 'rgb'}"
                save_image(
                    folder / f"{first + frame:010d}.png", photograph(yard, lens, car @ on_car[one], rng)
                )
    for drive, own in poses.items():
        write(
            root / f"data_poses/{drive}/poses.txt",
            "".join(f"{at} {row(pose[:3])}\n" for at, pose in own.items()),
        )
        cam0 = "".join(f"{at} {row(pose @ on_car[0])} \n" for at, pose in own.items())
        write(root / f"data_poses/{drive}/cam0_to_world.txt", cam0)
    for split in ("train", "val"):
        write(root / f"data_3d_semantics/train/2013_05_28_drive_{split}.txt", lists[split])
    return root


def semantickitti(root):
    """Frames 0, 5 and 7 of sequence 00, frame 0 of 08, and an unlabelled frame 0 of 11."""
    rng = np.random.default_rng(1)
    from_scan = np.linalg.inv(synthetic.camera_pose(PINHOLE, (0.3, 0, -0.1), 0))
    for sequence, frames in (("00", (0, 5, 7)), ("08", (0,)), ("11", (0,))):
        folder, yard = root / "dataset/sequences" / sequence, synthetic.build_yard(rng)
        scanners = [motion((0, 0, frame / 10), (frame / 8, 0, 2.5)) for frame in range(10)]
        cameras = [scanner @ np.linalg.inv(from_scan) for scanner in scanners]
        write(
            folder / "poses.txt",
            "".join(f"{row((np.linalg.inv(cameras[0]) @ one)[:3])}\n" for one in cameras),
        )
        write(folder / "calib.txt", f"P2: 40 0 47 20 0 41 14 0 0 0 1 0\nTr: {row(from_scan[:3])}\n")
        for frame in frames:
            points, labels = scan(yard, scanners[frame][:3, 3], 4000, rng)
            own = (points - scanners[frame][:3, 3]) @ scanners[frame][:3, :3]
            (folder / "velodyne").mkdir(exist_ok=True)
            np.column_stack([own, rng.random(len(own))]).astype("<f4").tofile(
                folder / f"velodyne/{frame:06d}.bin"
            )
            if sequence != "11":
                (folder / "labels").mkdir(exist_ok=True)
                (SEMANTICKITTI_IDS[labels] + (3 << 16)).astype("<u4").tofile(
                    folder / f"labels/{frame:06d}.label"
                )
            left = cameras[frame] @ motion((0, 0, 0), (-0.5, 0, 0))
            save_image(folder / f"image_2/{frame:06d}.png", photograph(yard, PINHOLE, left, rng))
    return root
