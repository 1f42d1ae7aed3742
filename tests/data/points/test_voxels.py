"""Voxels, the cylinders and crops that are cut from them, and their cache."""

import os
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from surefoot import InputError
from surefoot.data._io.cache import ArrayCache, Cache
from surefoot.data._points.photos import Cropping, Lens, Photo
from surefoot.data._points.store import Store
from surefoot.data._points.voxels import Preparation, voxelize
from tests.data.points import trees
from tests.data.points.fixtures import checked, prepare


def voxels_of(points, labels=None, size=0.5):
    labels = np.zeros(len(points), np.int16) if labels is None else labels
    return voxelize(points, np.zeros((len(points), 0)), labels, size, 3, Path("cloud.ply"))


def test_a_voxel_has_the_mean_and_the_commonest_label_of_its_points():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, (12, 3, 1), (2000, 3)) + np.array([5e5, -4e6, 100])
    points[7], labels = np.nan, rng.integers(-1, 3, 2000).astype(np.int16)
    voxels = voxels_of(points, labels)
    assert voxels.of_points[7] == -1
    assert len(voxels) == len(np.unique(np.delete((points - voxels.origin) // 0.5, 7, 0), axis=0))
    for row in range(len(voxels)):
        own = voxels.of_points == row
        np.testing.assert_allclose(voxels.origin + voxels.points[row], points[own].mean(0), rtol=0, atol=1e-5)
        counts = Counter(labels[own & (labels >= 0)].tolist()) or {-1: 1}
        assert counts[voxels.labels[row]] == max(counts.values())
    for label, centres in enumerate(np.split(voxels.centres, voxels.centre_starts[1:-1])):
        assert set(voxels.labels[centres]) == {label}


def test_cylinders_are_exact_and_a_grid_of_them_covers_everything():
    voxels = voxels_of(np.random.default_rng(0).uniform(-20, 20, (5000, 3)), size=0.1)
    covered = np.zeros(len(voxels), bool)
    for centre in [*voxels.grid(1.4 * 6), np.array([-50, 3]), np.array([1e9, 0])]:
        rows = voxels.cylinder(centre, 6)
        assert rows.tolist() == np.flatnonzero(np.hypot(*(voxels.points[:, :2] - centre).T) <= 6).tolist()
        covered[rows] = True
    assert covered.all()


def test_no_points_are_ordinary_and_a_stray_one_is_named():
    assert not len(voxels_of(np.empty((0, 3))).cylinder(np.zeros(2), 6))
    with pytest.raises(InputError, match=r"cloud\.ply: is 1e\+30 across"):
        voxels_of(np.array([[0, 0, 0], [1e30, 0, 0]]))


@pytest.fixture
def ramps(tmp_path):
    """Two images whose red is x, whose green is y, and whose blue is their number."""
    y, x = np.indices((100, 250))
    photos = [
        Photo(tmp_path / f"{index}.png", Lens("pinhole", (), (100, 250)), np.eye(4)) for index in range(2)
    ]
    for index, photo in enumerate(photos):
        trees.save_image(photo.path, np.dstack([x, y, 0 * x + index]).astype(np.uint8))
    return photos


@pytest.mark.parametrize(
    ("size", "scale", "most"), [((48, 64), 1, 99), ((48, 64), 1, 3), ((128, 32), 0.5, 99)]
)
def test_views_keep_their_pixels_in_the_crops(ramps, size, scale, most):
    rng = np.random.default_rng(0)
    images, pixels = rng.integers(0, 2, 900), rng.integers(0, (250, 100), (900, 2))
    crops = Cropping(size, scale, most)(ramps, np.arange(900) // 2, images, pixels, rng)
    assert len(crops.views) == 900 if most == 99 else len(crops.images) == most
    x, y = crops.pixels.round().astype(int).T
    found = crops.images[crops.owners, y, x]
    np.testing.assert_allclose(found[:, :2], pixels[crops.views], atol=0 if scale == 1 else 1)
    assert found[:, 2].tolist() == images[crops.views].tolist()


def test_images_that_are_kept_decoded_give_the_same_crops(ramps, tmp_path):
    views = np.arange(2), np.zeros(2, int), np.array([[0, 0], [249, 99]])
    plain, *kept = (
        Cropping((32, 64), 0.5, 9, folder and ArrayCache(folder, "photos", ""))(
            ramps, *views, np.random.default_rng(0)
        )
        for folder in (None, tmp_path / "kept", tmp_path / "kept")
    )
    np.testing.assert_equal(kept, [plain, plain])


def test_a_glimpse_is_dropped_and_unseen_voxels_are_favoured(ramps):
    rng, corners = np.random.default_rng(0), np.array([[0, 0], [249, 99]])
    cropping = Cropping((128, 256), 1, 2)
    assert not len(cropping(ramps, np.arange(2), np.zeros(2, int), corners // 20, rng).images)
    voxels, images = np.array([0, 1, 0, 1, 2, 3]), np.repeat([0, 1, 2], 2)
    photos, pixels = [*ramps, ramps[0]], np.tile(corners, (3, 1))
    drawn = [cropping(photos, voxels, images, pixels, rng).views for _ in range(100)]
    assert sum(set(voxels[views]) == {0, 1, 2, 3} for views in drawn) > 75  # 67 by chance


@pytest.fixture
def stored(disk, yards, copy_of, tmp_path):
    dataset = checked(copy_of(yards))
    scene, store = (
        dataset.split("val")[0],
        Store(Cache(tmp_path / "cache", "voxels"), Preparation(0.15, (), 20, dataset.table)),
    )
    made = prepare(scene, dataset.table)
    store.entry(scene).open()
    return store, made


def test_a_stored_scene_is_mapped_back_whole(stored):
    store, made = stored
    entry = store.entry(made.scene)
    _, voxels, views = entry.open()
    for field in fields(voxels):
        np.testing.assert_array_equal(
            getattr(voxels, field.name), getattr(made.voxels, field.name), strict=True
        )
    np.testing.assert_equal(views, made.views)
    assert not voxels.points.flags.owndata
    with safe_open(entry.path, "np") as file:
        assert file.metadata()["version"] == "2"


def test_no_change_leaves_a_stale_scene(stored, monkeypatch, tmp_path):
    store, (scene, *_) = stored
    first, *others = scene.photos
    moved = first._replace(pose=first.pose + 1e-6 * np.eye(4, k=3))
    resized = first._replace(lens=first.lens._replace(size=(95, 192)))
    for photos in ([moved, *others], [resized, *others], others):
        assert not store.entry(replace(scene, photos=photos)).is_ready()
    table = replace(store.how.table, values=store.how.table.values[::-1])
    for change in ({"voxel_size": 0.2}, {"max_range": 19}, {"attributes": ("colour",)}, {"table": table}):
        assert not replace(store, how=replace(store.how, **change)).entry(scene).is_ready()
    with monkeypatch.context() as patch:
        patch.setattr("surefoot.data._points.store.VERSION", 0)
        assert not store.entry(scene).is_ready()
    assert store.entry(scene).is_ready()

    before = scene.source.stat()
    scene.source.write_bytes(scene.source.read_bytes()[:-1] + b"\5")
    os.utime(scene.source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not store.entry(checked(tmp_path / "mes données").split("val")[0]).is_ready()
    store.entry(scene).path.unlink()
    with pytest.raises(InputError, match="has changed since it was checked"):
        store.entry(scene).open()
    assert not store.entry(scene).is_ready()


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_a_file_that_is_cut_short_is_made_again(stored, kept):
    entry = stored[0].entry(stored[1].scene)
    entry.path.write_bytes(entry.path.read_bytes()[:kept])
    assert not entry.is_ready()
    _, voxels, views = entry.open()
    np.testing.assert_equal((vars(voxels), views), (vars(stored[1].voxels), stored[1].views))
    assert entry.is_ready()


def test_a_full_disk_leaves_nothing_behind(stored, monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    store, made = stored
    monkeypatch.setattr(os, "fsync", fail)
    np.testing.assert_equal(store.entry(made.scene, is_scored=False).open().views, made.views)
    assert "cannot be written (No space left" in capsys.readouterr().err
    assert len([path for path in store.cache.room.folder.rglob("*") if path.is_file()]) == 1


def test_a_training_scene_keeps_nothing_for_each_point_but_can_be_scored(stored):
    store, made = stored
    entry = store.entry(replace(made.scene, photos=()), is_scored=False)
    entry.open()
    assert entry.path.stat().st_size < 14 * len(made.voxels) + made.voxels.centres.nbytes + 4096
    assert entry.open().views.starts.tolist() == [0] * (len(made.voxels) + 1)
    np.testing.assert_equal(vars(entry.open(to_score=True).voxels), vars(made.voxels))
