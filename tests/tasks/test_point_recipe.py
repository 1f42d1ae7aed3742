"""`sparse_unet`'s published recipe: the mixes, the loss, and coordinates as input."""

from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import surefoot
from benchmarks.peers import mmdetection3d
from surefoot import InputError, ops
from surefoot._engine.stepper import Stepper
from surefoot._tasks.jobs import _for_task
from surefoot._tasks.point_labelling import Labeller
from surefoot.data import Sample
from surefoot.data._points.mixing import Mixing, Rows
from tests.engine.test_on_gpu import losses
from tests.tasks.parts import training_of

SMALL = {"stem_width": 8, "widths": [8], "depths": [1], "decoder_widths": [8, 8], "voxel_size": 0.5}
QUICK = {"recipe": "paper", "batch_size": 2, "workers": 0, "precision": "float32", "log_every": 1, **SMALL}
CLASSES, PITCH = ["road", "Car", "pole"], (-25, 3)
needs_peer = pytest.mark.skipif(find_spec("mmdet3d") is None, reason="needs mmdetection3d")
pytestmark = pytest.mark.usefixtures("no_report")


def scan(seed, count=1500):
    """Its attributes are each point's number, and a normal that points away from the sensor."""
    rng = np.random.default_rng(seed)
    yaw, pitch = rng.uniform(-np.pi, np.pi, count), np.radians(rng.uniform(-28, 6, count))
    rays = np.column_stack([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)])
    attributes = np.column_stack([seed * count + np.arange(count), rays]).astype(np.float32)
    return Rows(rays * rng.lognormal(2, 0.7, (count, 1)), attributes, rng.integers(-1, 3, count))


def training_on_scans(shift=0, **settings):
    samples = [Sample(points=one.points + shift, labels=one.labels) for one in map(scan, range(3))]
    data = _for_task(surefoot.data.Dataset({"train": samples}, CLASSES), "points")
    return training_of("sparse_unet", data, **SMALL | settings)


class Draws:
    """Stands in for either side's generator."""

    def __init__(self, *values):
        self.left = list(values)

    def random(self, count=None):
        return np.array([self.random() for _ in range(count)]) if count else self.left.pop(0)

    def integers(self, low, high):
        assert (low, high) == (3, 7)
        return self.random()


@needs_peer
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "draws", [[3], [4], [5], [6], [0.2, 0.1, 0.3, 0.9], [0.4, 0.8, 0.9, 0], [0.6, 0.5, 0.5]], ids=str
)
def test_the_mixes_are_mmdetection3ds_on_the_same_draws(draws, monkeypatch):
    mmdetection3d.load()
    from mmdet3d.datasets.transforms import LaserMix, PolarMix
    from mmdet3d.structures import LiDARPoints

    own, other = scan(0), scan(1)
    given = [
        {
            "points": LiDARPoints(np.hstack([one.points, one.attributes[:, :1]]), 4),
            "pts_semantic_mask": one.labels,
        }
        for one in (own, other)
    ]
    if len(draws) == 1:
        theirs = LaserMix(draws, PITCH).laser_mix_transform(*given)
    else:  # It also draws whether to paste, which it always does.
        monkeypatch.setattr(np.random, "random", Draws(*draws[:-2], 0, *draws[-2:]).random)
        theirs = PolarMix([1, 2]).polar_mix_transform(*given)
    rng = Draws(0.2 if len(draws) == 1 else 0.7, *draws)
    ours = Mixing(0.5, 0.5, PITCH, [1, 2], slice(1, 4))(own, lambda: other, rng)
    table = theirs["points"].numpy()
    mine, peers = (np.argsort(numbers, kind="stable") for numbers in (ours.attributes[:, 0], table[:, 3]))
    np.testing.assert_array_equal(ours.attributes[mine, 0], table[peers, 3])
    np.testing.assert_array_equal(ours.labels[mine], theirs["pts_semantic_mask"][peers])
    np.testing.assert_allclose(ours.points[mine], table[peers, :3], atol=1e-4)
    rays = ours.points / np.linalg.norm(ours.points, axis=1, keepdims=True)
    np.testing.assert_allclose(ours.attributes[:, 1:], rays, atol=1e-6)
    assert not rng.left


@needs_peer
def test_the_recipes_mixes_are_those_of_the_config(sequences):
    name = ".mim/configs/minkunet/minkunet34_w32_torchsparse_8xb2-laser-polar-mix-3x_semantickitti.py"
    choice = run_path(Path(find_spec("mmdet3d").origin).parent / name)["train_pipeline"][3]
    (laser,), (polar,) = choice["transforms"]
    mixing = training_of("sparse_unet", sequences, **QUICK).data._mixing
    assert [mixing.laser, mixing.polar] == choice["prob"] and list(mixing.pitch) == laser["pitch_angles"]
    assert mixing.pasted == polar["instance_classes"] and laser["num_areas"] == [3, 4, 5, 6]
    assert (polar["swap_ratio"], polar["rotate_paste_ratio"]) == (0.5, 1)


def test_each_mix_is_drawn_as_often_as_asked_and_takes_empty_scans():
    mixing, rng, own = Mixing(0.2, 0.3, PITCH, [1], slice(0)), np.random.default_rng(0), scan(0, 50)
    mixed = [mixing(own, lambda: scan(1, 0), rng) for _ in range(500)]
    assert np.mean([one is own for one in mixed]) == pytest.approx(0.5, abs=0.06)
    assert np.mean([len(one.points) < 50 for one in mixed]) == pytest.approx(0.35, abs=0.06)


def test_a_sample_is_mixed_and_moved_about_the_sensor():
    training = training_on_scans(
        laser_mix=0.5, polar_mix=0.5, coordinates=True, scale=(1, 1), voxel_size=0.01
    )
    settings = training.task.settings
    assert settings.polar_mix_classes == ("Car",) and settings.laser_mix_pitch == (-28, 6)
    points, _, labels = map(np.concatenate, zip(*map(scan, range(3)), strict=True))
    rings, sizes = torch.tensor(np.column_stack([np.hypot(*points.T[:2]), points[:, 2]])), set()
    for seed in range(6):
        batch = training.data.batch([(0, np.random.default_rng(seed))])
        _, height, x, y, z = batch["features"].double().T
        is_near = torch.cdist(torch.stack([x.hypot(y), z], 1), rings) < 2e-3
        assert (is_near & (batch["labels"][:, None] == torch.tensor(labels))).any(1).all()
        assert (z - height).std() < 1e-5 and 0.08 < (height < 0).float().mean() < 0.12
        sizes.add(len(z))
    assert len(sizes) > 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"laser_mix": 0.6, "polar_mix": 0.5}, "1 at most"),
        ({"laser_mix": 1, "laser_mix_pitch": (3, -25)}, "lowest beam"),
        ({"laser_mix": 1, "radius": 5}, "radius=None"),
        ({"polar_mix": 1, "polar_mix_classes": ["cars"]}, "Did you mean 'Car'"),
        ({"polar_mix": 1, "shift": 300}, "(?s)single scans.*polar_mix=0"),
        ({"coordinates": True, "shift": 300}, "(?s)single scans.*coordinates=False"),
        ({"class_weights": [1, 2]}, "2 values for 3 classes"),
        ({"loss": "ce+lovas"}, "lovasz"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        training_on_scans(**settings)


def test_nor_are_photos_or_joined_scans_mixed(sequences, windows):
    with pytest.raises(InputError, match="takes images"):
        training_of("deepviewagg", sequences, laser_mix=0.5)
    with pytest.raises(InputError, match="single scans"):
        training_of("sparse_unet", windows, laser_mix=0.5, radius=None)


def test_class_weights_weigh_cross_entropy_and_not_lovasz():
    task = training_on_scans(loss="ce+2*lovasz", class_weights="balanced").task
    counts = np.bincount(np.concatenate([scan(seed).labels for seed in range(3)]) + 1)[1:]
    assert task.description["class_weights"] == pytest.approx(1 / np.log(1.1 + counts / counts.sum()))
    task._class_weights, logits, labels = (
        torch.tensor([1.0, 9, 3]),
        torch.randn(60, 3),
        torch.arange(60) % 4 - 1,
    )
    coords = F.pad(torch.arange(60, dtype=torch.int32)[:, None], (3, 0))
    found = task.loss(lambda _: logits, {"coords": coords, "features": logits, "labels": labels})["loss"]
    expected = F.cross_entropy(logits, labels, task._class_weights, ignore_index=-1)
    assert found == pytest.approx(
        expected + 2 * ops.segmentation_loss(logits, labels, "lovasz", ignore_index=-1)
    )


@pytest.fixture(scope="module")
def run(sequences, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    surefoot.train("sparse_unet", sequences, out, steps=4, schedule="constant", device="cpu", **QUICK)
    return out


def test_the_recipe_resumes_exactly(run, sequences, tmp_path):
    surefoot.train("sparse_unet", sequences, tmp_path, steps=2, schedule="constant", device="cpu", **QUICK)
    with pytest.raises(InputError, match="takes coordinates"):
        surefoot.train("sparse_unet", None, tmp_path, resume=True, steps=4, coordinates=False, device="cpu")
    surefoot.train("sparse_unet", None, tmp_path, resume=True, steps=4, device="cpu")
    assert losses(tmp_path) == losses(run) and len(losses(run)) == 4


def test_fine_tuning_keeps_the_coordinates(run, sequences):
    assert training_of(
        "sparse_unet", sequences, pretrained=str(run), voxel_size=0.5
    ).task.features.coordinates


def test_the_device_gives_the_coordinates_that_the_host_does(run, device, monkeypatch, capsys):
    trained, plain = (surefoot.load(run, device=device.type) for _ in range(2))
    assert plain.module  # Once it is lent, it runs as it is.
    trained._task.labeller.sorts_on_device, plain._task.labeller.sorts_on_device = True, False
    if device.type == "cpu":
        monkeypatch.setattr(Labeller, "_pads", lambda self, count: self is trained._task.labeller)
    points, found = np.column_stack([scan(0).points, np.full(1500, 0.5)]).astype(np.float32), []
    for shift in (0, 8, -16, 32):  # The last are replays.
        moved = points + np.float32([shift, 0, 0, 0])
        found.append(trained.predict(moved, probabilities=True))
        np.testing.assert_allclose(found[-1], plain.predict(moved, probabilities=True), atol=1e-5)
    assert np.abs(found[0] - found[-1]).mean() > 1e-5
    assert "sensor" not in capsys.readouterr().err
    trained.predict(points + np.float32([4000, 0, 0, 0]))
    assert "sensor" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_recipes_step_is_a_graph_that_trains_as_eager_steps_do(sequences, tmp_path, monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    call, counts = Stepper.__call__, []

    def counted(*given, **options):
        replays.clear()
        values = call(*given, **options)
        counts.append(len(replays))
        return values

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(None) or replay(graph))
    monkeypatch.setattr(Stepper, "__call__", counted)
    for graph in (False, "auto"):
        settings = {"steps": 24, "optimizer": "sgd", "lr": 0.01, "cuda_graph": graph}
        surefoot.train("sparse_unet", sequences, tmp_path / str(graph), **settings, **QUICK)
    assert max(counts) == 1 and sum(counts) >= 10
    assert losses(tmp_path / "auto") == pytest.approx(losses(tmp_path / "False"), rel=1e-3)
