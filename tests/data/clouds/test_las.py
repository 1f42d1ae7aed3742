import struct

import laspy
import numpy as np
import pytest

from surefoot import InputError
from surefoot.data import open_dataset, read_points
from surefoot.data._io.clouds import read_columns
from surefoot.data._io.las import crs_unit
from surefoot.data._io.las_copy import write_classified, write_with_extra_dimension
from surefoot.data._io.ply_pcd import write_ply
from tests.data.clouds.files import SAMPLES, copc_bytes, las_bytes, survey
from tests.data.lidar.trees import write

CODES = np.arange(24) + 8


@pytest.mark.parametrize("suffix", [".las", ".LAZ"])
@pytest.mark.parametrize("point_format", [3, 8])
def test_every_dimension_is_a_column(tmp_path, point_format, suffix):
    las = survey(point_format=point_format)
    cloud = read_columns(write(tmp_path / f"a{suffix}", las_bytes(las, suffix == ".LAZ")))
    assert len(cloud) == len(list(las.point_format.dimension_names))
    np.testing.assert_array_equal(cloud.xyz, np.where(np.arange(24)[:, None] == 1, np.nan, las.xyz))
    for name in ("intensity", "return_number", "number_of_returns", "classification", "red", "gps_time"):
        np.testing.assert_array_equal(cloud[name], las[name])
    np.testing.assert_array_equal(cloud["echo_width"], las.points.array["Echo Width"] / 2)
    degrees = las.scan_angle_rank if point_format < 6 else las.scan_angle * 0.006
    np.testing.assert_allclose(cloud["scan_angle"], degrees, rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "unit"),
    [({1024: 2}, "degree"), ({3072: 32632}, "metre"), ({3072: 32767, 3076: 9002}, "foot"), ({}, None)],
)
def test_the_unit_comes_from_geotiff_keys(tmp_path, keys, unit):
    rows = np.array([(1, 1, 0, len(keys)), *((key, 0, 1, value) for key, value in keys.items())], "<u2")
    las = survey(point_format=1)
    las.vlrs.append(laspy.VLR("LASF_Projection", 34735, record_data=rows.tobytes()))
    assert crs_unit(write(tmp_path / "a.las", las_bytes(las))) == unit


@pytest.mark.parametrize("name", ["old.las", "new.las", "old.laz", "new.laz", "tile.copc.laz"])
def test_a_copy_differs_only_in_its_classes(tmp_path, monkeypatch, name):
    monkeypatch.setattr("surefoot.data._io.las.CHUNK_BYTES", 130)
    source, path = write(tmp_path / name, SAMPLES[name]()), tmp_path / f"copy-{name}"
    write_classified(source, path, np.array_split(CODES, 5))
    wanted, copy = laspy.read(source), laspy.read(path)
    wanted.classification = np.where(np.arange(24) == 1, wanted.classification, CODES)
    assert copy.points.array.tobytes() == wanted.points.array.tobytes()
    start = wanted.header.offset_to_point_data
    changed = np.flatnonzero(np.fromfile(source, "u1", start) != np.fromfile(path, "u1", start))
    assert set(changed) <= {*range(235, 243), *range(469, 477)}  # Where the EVLRs and COPC's octree start.
    assert crs_unit(path) == ("US survey foot" if name.startswith("new") else None)


def test_copc_can_still_be_queried(tmp_path):
    source = write(tmp_path / "a.copc.laz", copc_bytes(las := survey(300)))
    write_classified(source, tmp_path / "b.copc.laz", [np.full(300, 64)])
    with laspy.CopcReader.open(tmp_path / "b.copc.laz") as reader:
        root, rest = reader.query(level=0), reader.query(level=1)
    np.testing.assert_array_equal(np.append(root.X, rest.X), las.X)
    assert set(rest.classification) == {64}


@pytest.mark.parametrize("name", ["old.las", "new.laz", "tile.copc.laz"])
def test_wide_codes_go_beside_the_classification(tmp_path, name):
    source, path = write(tmp_path / name, SAMPLES[name]()), tmp_path / f"copy-{name}"
    write_with_extra_dimension(source, path, [100 * CODES])
    np.testing.assert_equal(read_columns(path), read_columns(source) | {"prediction": 100 * CODES})
    assert crs_unit(path) == crs_unit(source)


def test_a_file_gives_way_to_its_conversion(tmp_path):
    for name in ("train/a", "train/b", "val/c"):
        las = survey(seed=ord(name[-1]))
        las.classification = np.full(24, 2)
        write(tmp_path / f"clouds/{name}.LAS", las_bytes(las))
    write_ply(tmp_path / "clouds/train/a.ply", dict.fromkeys(("x", "y", "z", "label"), np.full(3, 2.0)))
    write(tmp_path / "classes.txt", b"2 ground\n6 building\n")
    assert [scene.source.name for scene in open_dataset(tmp_path).split("train")] == ["a.ply", "b.LAS"]


def patched(name, place, form, value):
    content = bytearray(SAMPLES[name]())
    struct.pack_into(form, content, place(content) if callable(place) else place, value)
    return bytes(content)


def start_of(content):
    return struct.unpack_from("<I", content, 96)[0]


def table_of(content):
    return struct.unpack_from("<Q", content, start_of(content))[0]


BAD = {
    "cut.las": (lambda: SAMPLES["old.las"]()[:-1], "holds 23 points, but its header says 24"),
    "unfinished.las": (lambda: patched("old.las", 107, "<I", 0), "holds 24 points, but its header says 0"),
    "into_evlrs.las": (lambda: patched("new.las", 247, "<Q", 25), "holds 24 points, but its header says 25"),
    "flat.las": (lambda: patched("old.las", 131, "<d", 0), "give no coordinates"),
    "vlrs.las": (lambda: patched("old.las", 100, "<I", 2**31), "does not hold the header"),
    "header.las": (lambda: patched("old.las", 96, "<I", 2**31), "limit of 64 MiB"),
    "many.laz": (lambda: patched("new.laz", 247, "<Q", 2**40), "more than the limit"),
    "cut.laz": (lambda: SAMPLES["old.laz"]()[:-100], "no table of its compressed chunks"),
    "chunks.laz": (lambda: patched("old.laz", lambda own: table_of(own) + 4, "<I", 2**31), "no table"),
    "layer.laz": (lambda: patched("new.laz", lambda own: start_of(own) + 50, "<I", 2**31), "damaged chunk"),
    "text.las": (lambda: b"1 2 3\n", "does not start with LASF"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_header_is_not_believed(tmp_path, name):
    with pytest.raises(InputError, match=f"{name}: .*{BAD[name][1]}"):
        read_points(write(tmp_path / name, BAD[name][0]()))
