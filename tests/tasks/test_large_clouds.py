"""Predictions go back into LAS files, and a cloud gets the same ones in blocks as it does whole."""

import laspy
import numpy as np
import pytest

from surefoot.data._io.clouds import read_columns
from surefoot.data._io.images import read_image
from tests.cli.program import surefoot, train
from tests.data.clouds.files import las_bytes, survey
from tests.data.lidar.trees import write

MODEL = {"stem_width": 4, "widths": "4,8", "depths": "1,1", "decoder_widths": "8,4,4", "voxel_size": 0.5}


def trained(folder, high):
    for seed, split in enumerate(("train", "val")):
        las = survey(500, seed=seed, side=10)
        las.classification = np.where(las.z > las.z.min() + 1.5, high, 2)
        write(folder / f"data/clouds/{split}/a.las", las_bytes(las))
    write(folder / "data/classes.txt", f"2 ground\n{high} wire\n".encode())
    settings = {**MODEL, "steps": 12, "lr": 0.05, "crop": ..., "features": "intensity,colour,return_number"}
    train(folder / "data", folder / "run", model="sparse_unet", **settings).succeeded()
    return folder / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("survey"), high=64)


def cut_small(monkeypatch):
    monkeypatch.setattr("surefoot._tasks.point_blocks.BLOCK_POINTS", 300)
    monkeypatch.setattr("surefoot._tasks.point_blocks._POINTS_SAMPLED", 1000)
    for module in ("las", "records"):
        monkeypatch.setattr(f"surefoot.data._io.{module}.CHUNK_BYTES", 20_000)


def predict(run, source, out, *settings):
    return surefoot("predict", run, source, "--out", out, "--device", "cpu", *settings)


def test_blocks_give_what_the_whole_cloud_does(run, tmp_path, monkeypatch):
    las = survey(3000, side=24)
    for name in ("red", "green", "blue"):
        las[name][:1500] >>= 8  # Alone, these would pass for 8-bit colours.
    source, settings = write(tmp_path / "a.laz", las_bytes(las, True)), ("radius=3", "probabilities=true")
    predict(run, source, tmp_path / "whole", *settings).succeeded()
    cut_small(monkeypatch)
    monkeypatch.setattr("surefoot._tasks.points.read_input", None)  # Nothing may read it whole.
    assert "3,000 points" in predict(run, source, tmp_path / "blocks", *settings).succeeded().out
    whole, blocks = (np.load(tmp_path / f"{out}/probabilities/a.npy") for out in ("whole", "blocks"))
    np.testing.assert_allclose(blocks, whole, atol=1e-3, strict=True)
    for out in (tmp_path / "whole", tmp_path / "blocks"):
        labels, copy = np.load(out / "predictions/a.npy"), laspy.read(out / "classified/a.laz")
        assert set(np.delete(labels, 1)) == {2, 64}
        assert (labels == np.array([2, 64])[whole.argmax(1)]).mean() > 0.995
        las.classification = np.where(las.withheld, las.classification, labels).astype("u1")
        assert copy.points.array.tobytes() == las.points.array.tobytes()
        assert read_image(out / "pictures/a.jpg").shape[1] == 1400


def test_a_heap_a_stray_point_and_map_coordinates(run, tmp_path, monkeypatch):
    las, names = survey(2000), "x,y,z,intensity,red,green,blue,return_number"
    table = np.column_stack([las[name] for name in names.split(",")])
    table[500:, :3], table[7, 0], table[8, 0] = table[0, :3], np.nan, table[8, 0] + 900
    np.save(tmp_path / "a.npy", table)
    cut_small(monkeypatch)
    said = predict(run, tmp_path / "a.npy", tmp_path / "out", f"columns={names}").succeeded()
    assert "in cylinders" in said.out + said.err
    labels, coloured = (
        np.load(tmp_path / "out/predictions/a.npy"),
        read_columns(tmp_path / "out/coloured/a.ply"),
    )
    assert set(labels[500:]) == {labels[0]}
    assert np.flatnonzero(~np.isin(labels, [2, 64])).tolist() == [7]
    np.testing.assert_array_equal(coloured.xyz, table[:, :3])
    np.testing.assert_array_equal(coloured["label"], labels)


def test_codes_past_five_bits_are_never_cut(run, tmp_path):
    source = write(tmp_path / "a.las", las_bytes(las := survey(200, point_format=3, side=5)))
    assert "wire is 64" in predict(run, source, tmp_path / "out", "pictures=no").succeeded().err
    copy = laspy.read(tmp_path / "out/classified/a.las")
    np.testing.assert_array_equal(copy.classification, las.classification)
    np.testing.assert_array_equal(copy.prediction, np.load(tmp_path / "out/predictions/a.npy"))


def test_a_large_cloud_that_fails_leaves_nothing(run, tmp_path, monkeypatch):
    cut_small(monkeypatch)
    source = write(tmp_path / "a.las", las_bytes(survey(1000, point_format=1)))
    predict(run, source, tmp_path / "out").failed("a.las: has no colour")
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".surefoot-predict"]


def test_a_copy_never_replaces_its_source(run, tmp_path):
    source = write(tmp_path / "classified/a.las", las_bytes(survey()))
    predict(run, source, tmp_path).failed("its results would replace it")
