"""Point segmentation in the padded form, which CUDA graphs hold, gives what it does without."""

from contextlib import closing
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import surefoot
from surefoot import InputError, create_model
from surefoot._engine.optimizer import Optimizer
from surefoot._engine.padding import Padding
from surefoot._engine.stepper import Stepper, training_stream
from surefoot._engine.world import World
from surefoot._tasks.point_labelling import Labeller
from surefoot._tasks.voxel_batches import PointData, make_piece
from surefoot._tasks.voxel_tensors import Voxelizer, padded_rows
from surefoot.data._points.dataset import scene_in_memory
from surefoot.data._points.features import Features
from surefoot.data._points.voxels import Preparation, Prepared, Voxels, voxelize
from tests.engine.test_on_gpu import losses
from tests.models.syncs import NoSyncs
from tests.ops.specs.sparse import voxels
from tests.ranks import run_on_ranks
from tests.tasks.parts import task_around

SHAPE = {"stem_width": 8, "widths": [8, 16], "depths": [1, 1], "decoder_widths": [8, 8, 8]}
SHALLOW = {"stem_width": 8, "widths": [8], "depths": [1], "decoder_widths": [8, 8]}
SOURCE, SIZE = Path("cloud"), 0.1
FEATURES = Features(("intensity", "normals", "time"), {"time": (0.5, 0.01)})


def cloud(dtype):
    """Many points lie on the sides of cells, where a mean may round into the next."""
    rng = np.random.default_rng(0)
    places = rng.normal(0, [2, 2, 0.1], (3000, 3))
    places[:2000] = places[:2000].round(1)
    places[::50, 1], places[7, 2] = np.nan, -np.inf
    attributes = rng.normal(0.5, 1, (3000, 5)).astype(np.float32)
    attributes[::9, 4] = np.nan
    return (places + (5e6 if dtype == np.float64 else 0)).astype(dtype), attributes


def sorted_on(device, *arrays):
    voxelizer = Voxelizer(SIZE, FEATURES, device)
    tensors = [padded_rows(one, device, np.nan).to(device) for one in arrays]
    with NoSyncs():
        return voxelizer, voxelizer.sort(*tensors)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [slice(None), slice(1, 2), slice(0, 1), slice(1024)], ids=str)
def test_the_device_makes_the_voxels_and_the_input_that_the_host_does(dtype, rows, device):
    places, attributes = (one[rows] for one in cloud(dtype))
    expected = voxelize(places, attributes, np.full(len(places), -1, np.int16), SIZE, 0, SOURCE)
    voxelizer, made = sorted_on(device, places, attributes)
    found = made.on_host(SIZE, len(places), count := made.counted(SIZE, SOURCE))
    for name in (field.name for field in fields(Voxels)):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name, strict=True)
    if count:
        piece = make_piece(Prepared(None, expected, None), np.arange(count), None, None, None, FEATURES)
        inputs, merged, usual = voxelizer.piece(made.means, made.real)
        assert inputs._real == len(piece.cells) and (len(piece.cells) < count or len(places) < 3000)
        np.testing.assert_array_equal(inputs.coords[merged[:count], 1:].cpu(), piece.cells[piece.merged])
        np.testing.assert_array_equal(inputs.features[merged[:count]].cpu(), piece.features[piece.merged])
        np.testing.assert_allclose(usual.cpu(), FEATURES.scaled(expected.attributes).mean(0), atol=1e-4)


def test_the_device_takes_a_scan_as_it_is_given(device):
    scan = np.hstack(cloud(np.float32))[:, [0, 1, 2, 7]] * np.float32([1, 1, 1, 40])
    scan[3, 3] = np.inf
    expected = Preparation(SIZE, ("intensity",), 20, None).voxels(
        *scene_in_memory(scan, (), None, ["intensity"])
    )
    made = sorted_on(device, scan)[1]
    found = made.on_host(SIZE, len(scan), made.counted(SIZE, SOURCE))
    np.testing.assert_array_equal(found.of_points, expected.of_points)
    np.testing.assert_allclose(found.attributes, expected.attributes, atol=1e-6, rtol=0)


def test_the_device_refuses_too_wide_a_cloud(device):
    made = sorted_on(device, np.array([[0, 0, 0], [0, 3e38, 0]], np.float32), np.ones((2, 5), np.float32))[1]
    with pytest.raises(InputError, match=r"3e\+38 across"):
        made.counted(SIZE, SOURCE)


def step_with_and_without_padding(rank, device, ranks, loss="ce"):
    """Ranks have different numbers of voxels, and the third none."""
    world, results = World(device, rank, ranks), []
    for pads in (False, True):
        torch.manual_seed(0)
        model = create_model("sparse_unet", 3, in_channels=2, **SHAPE).to(device, torch.float64)
        task = task_around(model, "points", 3, world, voxel_size=1, radius=None, max_range=20, loss=loss)
        task._class_weights = None if loss == "ce" else torch.tensor([1.0, 5, 2], device=device)
        task._strides, count = model._padded_strides, [300, 90, 0][rank]
        batch = {
            "coords": voxels(count, 10),
            "features": torch.randn(count, 2).double(),
            "labels": torch.randint(-1, 3, (count,)),
        }
        if pads:
            batch = Padding(task.measured, world)(batch, whole_room=True)
            assert [len(batch[f"coords{level}"]) for level in ("", 1, 2)] == [384, 256, 128]
        with NoSyncs() if pads and device.type == "cuda" else torch.enable_grad():
            values = task.loss(model, {name: one.to(device) for name, one in batch.items()})
            values["loss"].backward()
        results.append([values, model.state_dict(), [one.grad for one in model.parameters()]])
    assert_close(*results, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("loss", ["ce", "ce+lovasz"])
def test_padding_changes_no_loss_statistic_or_gradient(device, loss):
    with surefoot.deferred_checks():
        step_with_and_without_padding(0, device, 1, loss)


def steps_with_each_loss(rank, device):
    for loss in ("ce", "ce+lovasz"):
        step_with_and_without_padding(rank, device, 3, loss)


def test_nor_does_it_on_ranks_that_differ():
    run_on_ranks(steps_with_each_loss, 3)


def test_batches_of_any_lengths_get_few_shapes_and_lose_no_row():
    padding, rng, shapes, grown = (
        Padding(dict, World(torch.device("cpu"))),
        np.random.default_rng(0),
        set(),
        0,
    )
    for _ in range(300):
        rows = int(rng.lognormal(9, 0.3))
        batch = {"fine": torch.ones(rows, 2), "coarse": torch.ones(int(rows * rng.uniform(0.2, 0.4)))}
        padded = padding(batch, whole_room=False)
        for name, one in batch.items():
            assert padded[name].sum() == one.sum() and padded[f"real_{name}"] == len(one)
        if padding.has_grown:
            shapes, grown = set(), grown + 1
        shapes.add(tuple(one.shape for one in padded.values()))
        assert len(shapes) <= 12
    assert grown < 10 and len(shapes) > 2


@pytest.fixture(scope="module")
def run(yards, tmp_path_factory):
    settings = {"steps": 3, "batch_size": 1, "voxel_size": 0.5, "workers": 0, "precision": "float32"}
    surefoot.train("sparse_unet", yards, out := tmp_path_factory.mktemp("run"), **SHAPE, **settings)
    return out


@pytest.mark.parametrize("settings", [{}, {"radius": 15, "votes": 2}], ids=str)
def test_padded_prediction_is_that_of_the_host(run, yards, settings, device, monkeypatch):
    trained, plain = (surefoot.load(run, device=device.type, **settings) for _ in range(2))
    assert plain.module  # Once it is lent, it runs as it is.
    trained._task.labeller.sorts_on_device, plain._task.labeller.sorts_on_device = True, False
    if device.type == "cpu":
        monkeypatch.setattr(Labeller, "_pads", lambda self, count: count and self is trained._task.labeller)
    points = surefoot.data.open_dataset(yards).split("val")[0].points[::20].copy()
    points[5, 0] = np.nan
    for own in (points, points[:-30], points[9:], points[5:6], points[:0]):  # The third is a replay.
        expected = plain.predict(own, probabilities=True)
        np.testing.assert_allclose(trained.predict(own, probabilities=True), expected, atol=1e-5)
    labels = trained.predict(points)
    assert labels.dtype == np.int16 and labels[5] == -1 and (labels != plain.predict(points)).mean() < 0.002
    assert bool(trained._task.graphs._graphs) == (device.type == "cuda")
    if not settings:
        assert trained.evaluate()["miou"] == pytest.approx(plain.evaluate()["miou"], abs=0.01)


@pytest.mark.gpu
def test_clouds_of_ever_changing_sizes_take_no_more_memory(run):
    trained, rng, taken = surefoot.load(run), np.random.default_rng(0), []
    points = rng.uniform(0, 30, (2000, 3)).astype(np.float32)
    first = trained.predict(points)
    for sizes in rng.integers(1100, 1280, (3, 8)):
        trained.predict([points[:size] for size in sizes])
        taken.append(torch.cuda.memory_allocated())
    assert taken[2] <= taken[1] and len(trained._task.graphs._graphs) == 2
    np.testing.assert_array_equal(trained.predict(points), first)


@pytest.mark.gpu
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_graphs_train_as_eager_steps_do_while_batches_grow(yards, tmp_path, monkeypatch, accumulate):
    batch, capture, made, captured = PointData.batch, Stepper._capture, [], []

    def ever_larger(self, draws):
        made.append(None)
        share = (0.3 if len(made) < 6 * accumulate else 1) * (1 - len(made) % 2 / 2)
        return {name: one[: int(share * len(one))] for name, one in batch(self, draws).items()}

    monkeypatch.setattr(PointData, "batch", ever_larger)
    monkeypatch.setattr(Stepper, "_capture", lambda *given: captured.append(None) or capture(*given))
    settings = {"steps": 12, "voxel_size": 0.3, "workers": 0, "precision": "float32", "log_every": 1}
    settings |= {"optimizer": "sgd", "lr": 0.01, "accumulate": accumulate, "batch_size": 1, **SHALLOW}
    for graph in (False, "auto"):
        made.clear()
        surefoot.train("sparse_unet", yards, tmp_path / str(graph), cuda_graph=graph, **settings)
    assert len(captured) >= 2
    assert losses(tmp_path / "auto") == pytest.approx(losses(tmp_path / "False"), rel=1e-3)


def steps_on_a_rank(rank, device, graph):
    """The second rank's batches outgrow the room after the first capture."""
    torch.manual_seed(0)
    with training_stream(device), surefoot.deferred_checks():
        model = create_model("sparse_unet", 3, in_channels=2, **SHALLOW).to(device)
        settings = {"voxel_size": 1, "radius": None, "max_range": 20, "cuda_graph": graph}
        settings |= {"optimizer": "sgd", "precision": "float32", "backbone_lr_scale": 1}
        task = task_around(model, "points", 3, World(device, rank, 2), **settings)
        task._strides, task.pads_batches, found = model._padded_strides, True, []
        with closing(Stepper(task, Optimizer(model, task.settings))) as stepper:
            for step in range(15):
                count = 300 + step + rank * (600 if step > 11 else -200)
                batch = {"coords": voxels(count, 10), "features": torch.randn(count, 2)}
                found.append(stepper(batch | {"labels": torch.randint(3, (count,))}, 0.01).numbers[0].item())
            assert bool(stepper._graphs) == graph
    return found


def steps_both_ways(rank, device):
    assert steps_on_a_rank(rank, device, True) == pytest.approx(
        steps_on_a_rank(rank, device, False), rel=1e-3
    )


@pytest.mark.gpu
def test_two_nccl_ranks_outgrow_their_graphs_together():
    run_on_ranks(steps_both_ways, 2, backend="cpu:gloo,cuda:nccl", device="cuda")
