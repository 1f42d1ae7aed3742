"""Samples, the cache of scenes, and training on each format."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier, get_ident

import numpy as np
import pytest
import torch

from surefoot import train
from surefoot._engine.settings import Settings
from surefoot._engine.terminal import Terminal
from surefoot._engine.user_code import Source
from surefoot._engine.world import World
from surefoot._tasks.points import PointSegmentation
from surefoot._tasks.voxel_batches import (
    Augmentation,
    PointData,
    SceneCache,
    _balanced,
    collate,
    make_piece,
)
from surefoot.data import open_dataset
from surefoot.data._io.images import read_image
from surefoot.data._points.photos import Cropping
from surefoot.data._points.voxels import Preparation, Views
from tests.cli.program import contents, read_json, saved_steps, surefoot
from tests.data.points.fixtures import checked, prepare
from tests.tasks.parts import task_around
from tests.tasks.points import ENCODER, SMALL, train_small, without_images

pytestmark = pytest.mark.usefixtures("no_report", "disk")
MOVED = Augmentation(3.1416, (0.8, 1.2), flip=True, colour_jitter=0)


def entries(root, folder, world=None):
    dataset = checked(root)
    how, world = Preparation(0.3, (), 20, dataset.table), world or World(torch.device("cpu"))
    return SceneCache(Settings(decoded_cache=str(folder)), world, Terminal(quiet=True)).entries(
        dataset.split("train"), how
    )


def test_a_batch_keeps_each_voxel_with_its_label_and_its_pixels(yards):
    dataset = checked(yards)
    scenes = [prepare(scene, dataset.table) for scene in dataset.split("train")]
    rng, cropping = np.random.default_rng(0), Cropping((64, 64), 1, 5)
    samples = [make_piece(one, np.arange(len(one.voxels)), cropping, MOVED, rng) for one in scenes]
    batch = {name: value.numpy() for name, value in collate(samples).items()}
    assert len(np.unique(batch["coords"], axis=0)) == len(batch["coords"]) == len(batch["view_starts"]) - 1
    assert len(batch["images"]) == 15
    assert np.abs(batch["features"][batch["labels"] < 2, 1]).max() < 0.1  # Paving and lawn.

    owners = np.repeat(np.arange(len(batch["coords"])), np.diff(batch["view_starts"]))
    x, y = batch["view_pixels"].astype(int).T
    colours, start = batch["images"][batch["view_images"], y, x], 0
    for (scene, voxels, views), sample in zip(scenes, samples, strict=True):
        rows = np.unique(sample.merged, return_index=True)[1]
        np.testing.assert_array_equal(batch["labels"][start : start + len(rows)], voxels.labels[rows])
        images, (places, own) = [read_image(photo.path) for photo in scene.photos], views.of(rows)
        truth = {
            (start + place, *images[image][y, x])
            for place, image, (x, y) in zip(places, views.images[own], views.pixels[own], strict=True)
        }
        mine = (owners >= start) & (owners < (start := start + len(rows)))
        assert mine.sum() > 500
        assert set(zip(owners[mine], *colours[mine].T, strict=True)) <= truth


def test_classes_are_drawn_equally_and_scenes_by_their_centres():
    scenes, classes = _balanced(np.array([[3000, 0, 0], [0, 0, 0], [1000, 0, 2]]), 400)
    assert Counter(zip(classes.tolist(), scenes.tolist(), strict=True)) == {
        (0, 0): 150,
        (0, 2): 50,
        (2, 2): 200,
    }


def test_a_cylinder_holds_the_class_that_it_was_drawn_for(windows, tmp_path):
    data = PointData(
        Source(open_dataset(windows), "train"),
        entries(windows, tmp_path),
        0.5,
        None,
        replace(MOVED, scale=(1, 1)),
    )
    for index, label in enumerate(data._classes):
        batch = data.batch([(index, np.random.default_rng(index))])
        assert np.ptp(batch["coords"][:, 1:3].numpy(), axis=0).max() <= 4
        assert label in batch["labels"] or label in (0, 9)  # Ground can merge into what stands on it.
    assert len(data) == 102


def test_an_interrupted_build_goes_on_where_it_stopped(yards, tmp_path, monkeypatch):
    views, made = Preparation.views, []

    def stop_at_the_second(self, scene, *others):
        made.append(scene.name)
        if len(made) == 2:
            raise KeyboardInterrupt
        return views(self, scene, *others)

    monkeypatch.setattr(Preparation, "views", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        entries(yards, tmp_path)
    for _ in range(2):
        assert all(entry.is_ready() for entry in entries(yards, tmp_path))
    assert made == ["train/0000", "train/0001", "train/0001", "train/0002"]


class ThreadWorld(World):
    """Two ranks as threads, which start seconds sooner than processes."""

    meeting, values = Barrier(2, timeout=60), defaultdict(list)

    def gather(self, value):
        self.values[self.rank] = value
        self.meeting.wait()
        both = [self.values[0], self.values[1]]
        self.meeting.wait()
        return both

    def sum(self, tensor):
        return sum(self.gather(tensor))


def on_two_ranks(function):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, [ThreadWorld(torch.device("cpu"), rank, 2) for rank in range(2)]))


@pytest.mark.parametrize(("folders", "builds"), [("aa", 3), ("ab", 6)])
def test_ranks_share_the_build_if_they_share_a_disk(yards, tmp_path, monkeypatch, folders, builds):
    makers = []
    monkeypatch.setattr(
        Preparation, "views", lambda *given: makers.append(get_ident()) or Views.none(len(given[2]))
    )
    found = on_two_ranks(lambda world: entries(yards, tmp_path / folders[world.rank], world))
    assert all(entry.is_ready() for own in found for entry in own)
    assert (len(makers), len(set(makers))) == (builds, 2)


def test_ranks_weigh_voxels_equally():
    def loss(world):
        labels = torch.tensor([[0, 0, 0], [-1, -1, 2]][world.rank])
        batch = {"features": torch.eye(3), "coords": torch.eye(3, 4, dtype=torch.int32), "labels": labels}
        task = task_around(None, "points", 3, world, voxel_size=0.1)
        return task.loss(lambda voxels: voxels.features, batch)["loss"].item()

    joined = torch.nn.functional.cross_entropy(torch.eye(3)[[0, 1, 2, 2]], torch.tensor([0, 0, 0, 2]))
    assert np.mean(on_two_ranks(loss)) == pytest.approx(joined.item())


@pytest.mark.parametrize("batch_size", [1, 3])
def test_samples_and_batches_with_no_image_train(yards, copy_of, tmp_path, device, batch_size, monkeypatch):
    data, loss, images = (
        without_images(copy_of(yards), "train/0000", "train/0002", "val/0001"),
        PointSegmentation.loss,
        [],
    )

    def counted(self, network, batch):
        images.append(len(batch["images"]))
        return loss(self, network, batch)

    monkeypatch.setattr(PointSegmentation, "loss", counted)
    settings = {
        **SMALL,
        **ENCODER,
        "steps": 3,
        "batch_size": batch_size,
        "workers": 2 * (device.type == "cuda"),
    }
    scores = train("deepviewagg", data, tmp_path / "run", **settings, device=device.type)
    assert sorted(map(bool, images)) == [batch_size > 1, batch_size > 1, True]
    assert saved_steps(tmp_path / "run") == [
        3
    ]  # The trainer saves no weights after a step that is not finite.
    assert 0 < scores["point_accuracy"] <= 100


def test_a_batch_with_no_label_or_no_point_trains(tmp_path):
    (tmp_path / "data/clouds").mkdir(parents=True)
    (tmp_path / "data/classes.txt").write_text("a\nb")
    for name, labels in {"empty": [], "one": [1], "unlabelled": [-1, -1]}.items():
        cloud = np.array(
            [(x, 0, 0, label) for x, label in enumerate(labels)], [(one, "f4") for one in (*"xyz", "label")]
        )
        np.save(tmp_path / f"data/clouds/{name}.npy", cloud)
    train_small(tmp_path / "data", tmp_path / "run", model="sparse_unet", steps=3, batch_size=1).succeeded()
    surefoot(
        "predict", tmp_path / "run", tmp_path / "data", "--out", tmp_path / "out", "--device", "cpu"
    ).succeeded()
    assert np.load(tmp_path / "out/predictions/empty.npy").shape == (0,)


def test_kitti360_from_training_to_a_submission(windows, tmp_path):
    run, before = tmp_path / "run", contents(windows)
    outcome = train_small(windows, run, radius=4, cameras="0,2", decoded_cache="none").succeeded()
    assert "cylinders of radius 4 m" in outcome.err
    surefoot("predict", run, windows / "data_3d_semantics", "--out", tmp_path, "--device", "cpu").succeeded()
    found = np.load(tmp_path / "predictions/0000_0000000200_0000000299.npy")
    assert found.dtype == np.uint8
    assert (tmp_path / "predictions/0008_0000000300_0000000399.npy").exists()

    cloud = next(windows.rglob("0000000200_*.ply")).read_bytes().partition(b"end_header\n")[2]
    ids = np.frombuffer(cloud, "3f4,3u1,i4,i4,u1,f4")["f2"]
    right = found == np.select([ids == 34, ids == 37], [11, 17], ids)
    assert read_json(run / "scores.json")["val"]["point_accuracy"] == pytest.approx(100 * right.mean())
    assert contents(windows) == before


def test_semantickitti_from_training_to_a_submission(sequences, tmp_path):
    run = tmp_path / "run"
    train_small(sequences, run, model="sparse_unet").succeeded()
    assert read_json(run / "run.json")["options"]["in_channels"] == 3
    test = sequences / "dataset/sequences/11"
    surefoot("predict", run, test, "pictures=false", "--out", tmp_path / "out", "--device", "cpu").succeeded()
    ((path, content),) = contents(tmp_path / "out/sequences").items()
    assert path.as_posix() == "11/predictions/000000.label"
    assert len(content) == (test / "velodyne/000000.bin").stat().st_size // 4
    assert set(np.frombuffer(content, "<u4")) <= {
        10,
        11,
        15,
        18,
        20,
        30,
        31,
        32,
        40,
        44,
        48,
        49,
        50,
        51,
        70,
        71,
        72,
        80,
        81,
    }


def test_a_cache_that_cannot_be_written_is_done_without(yards, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SUREFOOT_CACHE", str(tmp_path / "file/cache"))
    assert "voxels are not kept" in train_small(yards, tmp_path / "run").succeeded().err
    train_small(yards, tmp_path / "other", decoded_cache=tmp_path / "file").failed("cannot be written")


def test_what_cannot_be_trained_is_explained(yards, copy_of, tmp_path):
    run = tmp_path / "run"
    train_small(yards, run, colour=True).failed("not every cloud has colour")
    train_small(yards, run, max_range=0.1).failed("no camera sees any training point", "max_range")
    train_small(yards, run, model="sparse_unet", backbone="resnet18").failed("deepviewagg")
    bare = without_images(copy_of(yards), "train/0000", "train/0001", "train/0002")
    train_small(bare, run).failed("no training cloud has an image", "sparse_unet")


def test_a_stopped_batch_is_replayed(yards, tmp_path):
    train_small(yards, tmp_path, lr=1e30, steps=6).failed("train/000", "surefoot replay")
    (batch,) = tmp_path.glob("*batch*")
    outcome = surefoot("replay", batch, "--device", "cpu")
    assert "The first module to return NaN or infinity is" in outcome.out + outcome.err
