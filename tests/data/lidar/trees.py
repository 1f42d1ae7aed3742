"""Small LiDAR datasets, and point-cloud files written without the code under test."""

import io
import struct

import numpy as np

from surefoot.data._lidar import check
from surefoot.data._registry import read_dataset
from tests.data.rotated.trees import write
from tests.data.trees import save

# The camera is 1 m in front of the LiDAR and half a metre below it.
CALIBRATION = """\
P0: 700 0 600 0 0 700 180 0 0 0 1 0
P2: 700 0 600 0 0 700 180 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 -0.5 1 0 0 -1.0
"""
CAR = "Car 0.00 0 0.21 300.5 170.0 600.0 280.0 1.5 1.6 4.0 -2.0 1.25 9.0 0.0"
DONT_CARE = "DontCare -1 -1 -10 5 6 50 60 -1 -1 -1 -1000 -1000 -1000 -10"
CAR_BOX = [10, 2, -1, 4, 1.6, 1.5, -np.pi / 2]
PLAIN_CAR = "10 2 -1 4 1.6 1.5 -1.5707963 Car"


def cloud(count=40, centre=CAR_BOX[:3], seed=0):
    """Points within a quarter of a metre of `centre`."""
    rng = np.random.default_rng(seed)
    return np.column_stack([rng.uniform(-0.25, 0.25, (count, 3)) + centre, rng.random(count)]).astype("f4")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def text_rows(points):
    return "".join(" ".join(map(repr, row)) + "\n" for row in points.tolist()).encode()


def ply(points, encoding="binary_little_endian"):
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity"))
    header = f"ply\nformat {encoding} 1.0\ncomment é\nelement vertex {len(points)}\n{properties}end_header\n"
    binary = points.astype(">f4" if "big" in encoding else "<f4").tobytes()
    return header.encode() + (text_rows(points) if encoding == "ascii" else binary)


def lzf_literals(content):
    runs = [content[start : start + 32] for start in range(0, len(content), 32)]
    packed = b"".join(bytes([len(run) - 1]) + run for run in runs)
    return struct.pack("<II", len(packed), len(content)) + packed


def pcd(points, encoding="binary"):
    header = (
        "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
        f"WIDTH {len(points)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(points)}\nDATA {encoding}\n"
    )
    bodies = {"ascii": text_rows(points), "binary": points.tobytes()}
    return header.encode() + bodies.get(encoding, lzf_literals(points.T.tobytes()))


def kitti_frame(folder, name="000000", labels=CAR, points=None, scans="velodyne", image=(360, 1200)):
    write(folder / scans / f"{name}.bin", (cloud() if points is None else points).tobytes())
    write(folder / "calib" / f"{name}.txt", CALIBRATION)
    if labels is not None:
        write(folder / "label_2" / f"{name}.txt", labels)
    if image:
        save(folder / "image_2" / f"{name}.png", np.zeros(image, bool))
    return folder


def plain_frame(root, name="a", labels=PLAIN_CAR, points=None, clouds="points", boxes="labels"):
    write(root / clouds / f"{name}.npy", npy(cloud() if points is None else points))
    write(root / boxes / f"{name}.txt", labels)
    return root


def checked(root):
    return check(read_dataset(root, "lidar", None))


def problems(root, severity):
    findings = checked(root).report.findings
    found = [f"{one.file.name}: {one.problem}" for one in findings if one.severity == severity]
    return [text for text in found if "there are no splits" not in text]
