import gc
import struct
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from surefoot import InputError
from surefoot.data import read_points
from surefoot.data._io.clouds import read_columns
from surefoot.data._io.ply_pcd import decompress
from tests.data.lidar.trees import lzf_literals, npy, pcd, ply, write

POINTS = np.random.default_rng(0).uniform([0, -30, -2, 0], [60, 30, 1, 1], (420, 4)).astype("f4")
FORMS = {
    "raw.bin": lambda points: points.tobytes(),
    "plain.npy": npy,
    "doubles.NPY": lambda points: npy(points.astype(">f8")),
    "by_columns.npy": lambda points: npy(np.asfortranarray(points)),
    "wide.npy": lambda points: npy(np.column_stack([points, points[:, 0]])),
    "organised.npy": lambda points: npy(points.reshape(2, len(points) // 2, 4)),
    "records.npy": lambda points: npy(np.rec.fromarrays(points.T[::-1], names="Intensity,z,y,x")),
    "text.ply": lambda points: ply(points, "ascii"),
    "windows.ply": lambda points: b"\xef\xbb\xbf" + ply(points, "ascii").replace(b"\n", b"\r\n\r\n"),
    "commas.ply": lambda points: ply(points, "ascii").replace(b".", b","),
    "little.ply": ply,
    "big.ply": lambda points: ply(points, "binary_big_endian"),
    "cloudcompare.ply": lambda points: ply(points).replace(b"intensity", b"scalar_Intensity"),
    "text.pcd": lambda points: pcd(points, "ascii").replace(b" ", b"\t").rstrip(),
    "binary.pcd": lambda points: pcd(points) + bytes(100),
    "compressed.pcd": lambda points: pcd(points, "binary_compressed"),
}


@pytest.mark.filterwarnings("ignore:.*no names for its 5 columns")
@pytest.mark.parametrize("count", [0, 2, 420])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_points(tmp_path, name, count):
    points = read_points(write(tmp_path / name, FORMS[name](POINTS[:count])))
    np.testing.assert_array_equal(points, POINTS[:count], strict=True)


def test_a_missing_intensity_is_zero(tmp_path):
    assert read_points(write(tmp_path / "a.npy", npy(np.array([[1, 2, 3]])))).tolist() == [[1, 2, 3, 0]]


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_a_mesh_keeps_every_property_of_its_vertices_in_its_type(tmp_path, encoding):
    header = (
        f"ply\nformat {encoding} 1.0\nelement camera 1\nproperty short focus\nelement vertex 1\n"
        "property uchar red\nproperty double x\nproperty float y\nproperty float32 z\nproperty int semantic\n"
        "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    )
    text = b"35\n200 1234567.125 2 3 -7\n3 0 0 0\n"
    binary = struct.pack(">hBdffiB3i", 35, 200, 1234567.125, 2, 3, -7, 3, 0, 0, 0)
    found = read_columns(
        write(tmp_path / "a.ply", header.encode() + (text if encoding == "ascii" else binary))
    )
    assert {name: (values.item(), values.dtype) for name, values in found.items()} == {
        "red": (200, "u1"),
        "x": (1234567.125, "f8"),
        "y": (2, "f8"),
        "z": (3, "f8"),
        "semantic": (-7, "i4"),
    }


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("binary", struct.pack("<3f4xH2x3f4xH2x", 1, 2, 3, 9, 4, 5, 6, 300)),
        ("binary_compressed", lzf_literals(struct.pack("<6f8x2H4x", 1, 4, 2, 5, 3, 6, 9, 300))),
        ("binary_compressed", lzf_literals(struct.pack("<6f2H", 1, 4, 2, 5, 3, 6, 9, 300))),
    ],
    ids=["binary", "compressed", "compressed without it"],
)
def test_padding_in_a_pcd_is_skipped(tmp_path, encoding, body):
    header = "FIELDS x y z _ intensity _\nSIZE 4 4 4 1 2 1\nTYPE F F F U U U\nCOUNT 1 1 1 4 1 2\n"
    path = write(tmp_path / "a.pcd", f"{header}WIDTH 1\nHEIGHT 2\nDATA {encoding}\n".encode() + body)
    assert read_points(path).tolist() == [[1, 2, 3, 9], [4, 5, 6, 300]]


def test_a_compressed_field_of_several_values_keeps_them_with_their_point(tmp_path):
    header = (
        "FIELDS x y z normal\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 2\nPOINTS 2\nDATA binary_compressed\n"
    )
    body = lzf_literals(struct.pack("<10f", 1, 4, 2, 5, 3, 6, 10, 11, 20, 21))
    found = read_columns(write(tmp_path / "a.pcd", header.encode() + body))
    assert (found["normal_0"].tolist(), found["normal_1"].tolist()) == ([10, 20], [11, 21])


def test_lzf_unpacks_what_liblzf_packed():
    packed = bytes.fromhex("040000c03f00e0ff03e17c070100c0e0ff03e17d07014040e0ff03e17907014040")
    content = decompress(packed, 1200)
    assert np.frombuffer(content, "<f4").tolist() == [1.5] * 100 + [-2] * 100 + [3] * 100


@pytest.mark.parametrize("packed", [b"\x20\x00", b"\x05ab", b"\x00a\xe0", b"\x00a\xe0\xff\x00", b"\x00a"])
def test_lzf_refuses_to_leave_its_buffers(packed):
    assert decompress(packed, 3) is None


@pytest.mark.parametrize("count", [420, 419], ids=["size fits four", "size does not"])
@pytest.mark.parametrize("width", [3, 5, 6, 7])
@pytest.mark.parametrize("intensity", [1, 255])
def test_a_scan_of_another_width_is_read_and_said_to_be(tmp_path, width, count, intensity):
    rings = np.arange(len(POINTS)) % 32
    wide = np.column_stack([POINTS * [1, 1, 1, intensity], rings, 0 * rings, -rings]).astype("f4")
    with pytest.warns(UserWarning, match=rf"a\.bin: seems by its values to hold {width} floats"):
        points = read_points(write(tmp_path / "a.bin", wide[:count, :width].tobytes()))
    np.testing.assert_array_equal(points[:, : min(width, 4)], wide[:count, : min(width, 4)])


@pytest.mark.parametrize(
    "fourth", [POINTS[:, 3] * 255, POINTS[:, 3] - 0.5, POINTS[:, 0], np.full(420, np.nan)]
)
def test_an_unusual_intensity_is_not_taken_for_another_width(tmp_path, fourth):
    points = np.column_stack([POINTS[:, :3], fourth]).astype("f4")
    np.testing.assert_array_equal(read_points(write(tmp_path / "a.bin", points.tobytes())), points)


def test_a_real_scan_with_a_fifth_float_is_read(tmp_path, sample_data):
    points = read_points(sample_data("kitti") / "training/velodyne/000010.bin")[:100_000]
    wide = read_columns(write(tmp_path / "a.bin", np.pad(points, [(0, 0), (0, 1)]).tobytes()))
    np.testing.assert_array_equal(wide.xyz, points[:, :3])


EXTRAS = np.random.default_rng(1).uniform(-1, 1, (420, 8))
MORE_FEATURES = {
    "as PCL keeps a point in memory": np.column_stack(
        [POINTS[:, :3], np.ones(420), POINTS[:, 3], 0 * POINTS[:, :3]]
    ),
    "normals": np.column_stack([POINTS, EXTRAS[:, :4]]),
    "colours and a label": np.column_stack([POINTS, np.abs(EXTRAS[:, :4] * 255).round()]),
    "twelve": np.column_stack([POINTS, EXTRAS]),
    "nine": np.column_stack([POINTS, EXTRAS[:, :5]]),
}


@pytest.mark.parametrize("name", MORE_FEATURES)
def test_more_features_are_not_taken_for_more_points(tmp_path, name):
    wide = MORE_FEATURES[name].astype("f4")
    with pytest.warns(UserWarning, match=f"to hold {wide.shape[1]} floats"):
        points = read_points(write(tmp_path / "a.bin", wide.tobytes()))
    np.testing.assert_array_equal(points, wide[:, :4])


def test_near_and_far_lasers_in_turn_are_not_taken_for_a_wider_point(tmp_path):
    bearings, reach = np.repeat(np.linspace(0, 1, 210), 2), np.tile([3.1, 60.2], 210)
    points = np.column_stack([reach * np.cos(bearings), reach * np.sin(bearings), POINTS[:, 2:]]).astype("f4")
    assert len(read_points(write(tmp_path / "a.bin", points.tobytes()))) == 420


BAD = {
    "text.bin": (b"1.5 2.5 3.5 0.5\n" * 4, "holds text"),
    "two.npy": (npy(POINTS) * 2, "several arrays"),
    "converted.ply": (ply(POINTS).replace(b"\n", b"\r\n"), "more than the 420 points"),
    "converted.pcd": (pcd(POINTS).replace(b"\n", b"\r\n"), "more than the 420 points"),
    "more.ply": (ply(POINTS, "ascii") + b"1 2 3 4\n", "more than the 420 points"),
    "more.pcd": (pcd(POINTS, "ascii") + b"1 2 3 4\n", "more than the 420 points"),
    "cut.bin": (POINTS.tobytes()[:-4], "6,716 bytes are not whole points"),
    "doubles.bin": (POINTS.astype("f8").tobytes(), "float64"),
    "misnamed.bin": (npy(POINTS), "Rename it to .npy"),
    "pointer.bin": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "turned.npy": (npy(POINTS.T), r"shape \(4, 420\)"),
    "cut.npy": (npy(POINTS)[:-1], "cut short"),
    "huge.npy": (npy(POINTS).replace(b"(420, 4), }        ", b"(42000000000, 4), }"), "cut short"),
    "pickle.npy": (npy(np.array([{}])), "pickled"),
    "cut.ply": (ply(POINTS)[:-1], "holds 419 points, but its header says 420"),
    "huge.ply": (
        ply(POINTS).replace(b"420", b"99999999999", 1),
        "99,999,999,999 points, more than the limit of 268,435,456",
    ),
    "word.ply": (ply(POINTS[:2], "ascii").replace(b"2\n", b"3\n", 1) + b"\n1 2 x 4", "line 13: '1 2 x 4'"),
    "flat.ply": (ply(POINTS).replace(b"float z", b"float w"), "no 'z'; they have x, y, w, intensity"),
    "list.ply": (ply(POINTS).replace(b"float intensity", b"list uchar int i"), "line 8: a list"),
    "mac.ply": (ply(POINTS, "ascii").replace(b"\n", b"\r"), "LF or CRLF"),
    "empty.pcd": (b"", "is empty"),
    "sizes.pcd": (pcd(POINTS).replace(b"SIZE 4 ", b"SIZE "), "line 4: SIZE has 3 values for 4 fields"),
    "cut.pcd": (pcd(POINTS, "binary_compressed")[:-1], "does not unpack to the 420 points"),
    "other.e57": (b"", "is not a point cloud"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name):
    content, cause = BAD[name]
    with pytest.raises(InputError, match=cause) as caught:
        read_points(write(tmp_path / name, content))
    assert caught.value.source == str(tmp_path / name)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.data._io.clouds.MAX_CLOUD_BYTES", 100)
    with pytest.raises(InputError, match="larger than the limit"):
        read_points(write(tmp_path / "a.bin", POINTS.tobytes()))


def test_threads_read_npy_files_at_once(tmp_path):
    """A collection inside the parser of the header lets another thread in, as any finalizer can."""
    path, filters, usual = write(tmp_path / "a.npy", npy(POINTS)), list(warnings.filters), gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(1e-5))
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            clouds = list(pool.map(read_points, [path] * 1000))
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.pop()
    assert (np.stack(clouds) == POINTS).all()
    assert warnings.filters == filters
