"""A cloud that its header or size rules out is refused before it is read."""

import io
import tracemalloc

import numpy as np
import pytest

from surefoot import InputError
from surefoot.data import read_points
from surefoot.data._io.clouds import read_point_labels
from surefoot.data._io.ply_pcd import write_ply
from surefoot.data._io.records import MAX_POINTS

MANY, SIDE = MAX_POINTS + 1, 2**14 + 1
PLY = (
    b"ply\nformat %b 1.0\nelement vertex %d\nproperty char x\nproperty char y\nproperty char z\nend_header\n"
)
PCD = b"FIELDS x y z\nSIZE 1 1 1\nTYPE I I I\n%b\nDATA %b\n"
PAST = r"has 268,4\d\d,\d\d\d points, more than the limit of 268,435,456"


def npy(shape, dtype):
    file, description = io.BytesIO(), np.lib.format.dtype_to_descr(np.dtype(dtype))
    np.lib.format.write_array_header_1_0(file, {"shape": shape, "fortran_order": False, "descr": description})
    return file.getvalue()


REFUSED = {
    "binary.ply": (PLY % (b"binary_little_endian", MANY), PAST),
    "text.ply": (PLY % (b"ascii", MANY), PAST),
    "scan.pcd": (PCD % (b"POINTS %d" % MANY, b"binary"), PAST),
    "organised.pcd": (PCD % (b"WIDTH %d\nHEIGHT %d" % (SIDE, SIDE), b"binary_compressed"), PAST),
    "scan.npy": (npy((MANY, 3), "i1"), PAST),
    "organised.npy": (npy((SIDE, SIDE, 3), "i1"), PAST),
    "fields.npy": (npy((SIDE, SIDE), [(axis, "i1") for axis in "xyz"]), PAST),
    "transposed.npy": (npy((3, MANY), "i1"), "has the wrong width"),
    "renamed.bin": (PLY % (b"ascii", MANY), "has the header of a .ply file"),
    "labels.npy": (npy((MANY,), "i4"), PAST),
    "labels.label": (b"", PAST),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_huge_file_is_refused_from_its_start(tmp_path, name):
    start, message = REFUSED[name]
    with (tmp_path / name).open("wb") as file:
        file.write(start)
        file.truncate(4 * MANY)  # A hole, which takes no disk.
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}: {message}"):
            (read_point_labels if name.startswith("labels") else read_points)(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
        (tmp_path / name).unlink()


def test_large_files_within_the_limit_are_read(tmp_path):
    points = np.random.default_rng(0).random((300_000, 4), np.float32)
    write_ply(tmp_path / "a.ply", dict(zip(("x", "y", "z", "intensity"), points.T, strict=True)))
    header = b"FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS 300000\nDATA binary\n"
    (tmp_path / "a.pcd").write_bytes(header + points.tobytes())
    np.save(tmp_path / "a.npy", points.reshape(300, 1000, 4))
    points.tofile(tmp_path / "a.bin")
    for suffix in ("ply", "pcd", "npy", "bin"):
        np.testing.assert_array_equal(read_points(tmp_path / f"a.{suffix}"), points)
