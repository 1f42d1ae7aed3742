"""RTMDet on hard ground truth. tests/compat/test_import_detectors.py compares it with the originals."""

import math
from copy import deepcopy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from benchmarks.trainer import training
from surefoot import create_model, deferred_checks
from surefoot._engine.network import Network
from surefoot._engine.settings import Settings
from surefoot._engine.stepper import training_stream
from surefoot.errors import InputError
from surefoot.models.layers import ConvNorm
from surefoot.ops._soft_labels import assign_soft_labels
from surefoot.ops._soft_labels.points import grid_points
from tests.models.syncs import NoSyncs
from tests.ranks import run_on_ranks


@pytest.fixture(scope="module", params=["rtmdet", "rtmdet_rotated"])
def model(request):
    torch.manual_seed(0)
    return create_model(request.param, 3, size="tiny")


def scene(model, boxes):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).view(1, -1, 5).repeat(2, 1, 1)
    labels = torch.arange(boxes.shape[1]).repeat(2, 1) % 3
    labels[1] = -1
    if model._box_width == 4:
        boxes = torch.cat([boxes[..., :2] - boxes[..., 2:4] / 2, boxes[..., :2] + boxes[..., 2:4] / 2], -1)
    return torch.randn(2, 3, 50, 70), boxes, labels


USUAL = [[30, 22, 50, 19, 0.3], [37, 27, 20, 30, -0.7]]
HARD = {
    "none": [],
    "degenerate": [[20, 20, 0, 0, 0], [30, 30, 9, 0, 1], [-900, 5, 9, 9, 0], [30, 20, 1e5, 1e5, 0]],
    "thousands": torch.rand(2000, 5, generator=torch.Generator().manual_seed(0)) * 50,
}


@pytest.mark.parametrize("case", HARD)
def test_any_ground_truth_trains_with_no_waiting(model, case):
    given = scene(model, HARD[case])
    model.train().zero_grad()
    with NoSyncs():
        model(*given)["loss"].backward()
    assert all(one.grad.isfinite().all() for one in model.parameters())


def test_a_bad_box_is_named_and_a_divergence_shows_in_the_loss(model):
    with pytest.raises(InputError, match=r"boxes\[0, 1, 2\]"):
        model(*scene(model, [[20, 20, 9, 9, 0], [20, 20, -9, 9, 0]]))
    diverged = deepcopy(model)
    diverged.regress.predict[0].bias.data.fill_(math.inf)
    assert diverged(*scene(model, [20, 20, 9, 9, 0]))["loss"].isnan()


def _step(rank, device):
    """Without a rank, on the whole batch. The second image has no objects."""
    torch.manual_seed(0)
    model = create_model("rtmdet_rotated", 3, size="tiny").to(device)
    given = scene(model, USUAL)
    network = model if rank is None else DistributedDataParallel(model)
    loss = network(*(one[slice(None) if rank is None else [rank]].to(device) for one in given))["loss"]
    loss.backward()
    return loss.detach(), model.regress.predict[0].bias.grad


def test_two_ranks_train_as_one():
    (loss, gradient), shares = _step(None, "cpu"), run_on_ranks(_step, 2)
    assert_close((shares[0][0] + shares[1][0]) / 2, loss, rtol=1e-3, atol=0)
    assert_close(shares[1][1], gradient, rtol=0, atol=1e-2 * gradient.abs().max().item())


def test_an_object_between_the_points_gets_the_nearest():
    points = grid_points(2, 3, torch.device("cpu"))
    logits, raw = torch.zeros(1, len(points), 1), torch.zeros(1, len(points), 5)
    boxes, labels = torch.tensor([[[0.0] * 5, [19, 27, 3, 2, 0]]]), torch.tensor([[-1, 0]])
    owner, quality = assign_soft_labels(logits, raw, boxes, labels, (2, 3), True)
    assert points[quality[0] > 0].tolist() == [[16, 24, 8]]
    assert (owner[quality > 0].item(), quality.sum().item()) == (1, pytest.approx(6 / 256))


def test_the_candidates_are_the_best_of_all_points_and_classes(model):
    images, limits = torch.randn(1, 3, 64, 96), {"score_threshold": 0, "nms_threshold": 1}
    few = deepcopy(model.eval())
    few.options["candidates"] = 9
    with NoSyncs():
        found = few(images, **limits)
    assert_close(found.scores, model(images, max_detections=9, **limits).scores)


def test_prediction_folds_every_norm(model):
    images, network = torch.randn(1, 3, 64, 96), Network(model.eval(), Settings(), torch.device("cpu"))
    assert_close(
        network(images, score_threshold=0).scores[:, 0], model(images, score_threshold=0).scores[:, 0]
    )
    with NoSyncs() as seen:
        network(images)
    assert not [name for name, _ in seen.calls if "batch_norm" in name]
    # Each convolution waits for its norm, so that on a GPU one kernel does the activation too.
    layers = [one for one in network._twin[0].modules() if isinstance(one, ConvNorm)]
    assert layers and all(one.conv(images) is images for one in layers)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["usual", *HARD])
def test_a_gpu_gives_the_cpus_losses_without_waiting(model, case):
    given = scene(model, HARD.get(case, USUAL))
    on_gpu, moved = deepcopy(model.train()).cuda(), [one.cuda() for one in given]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), deferred_checks(), NoSyncs():
        losses = on_gpu(*moved)
    assert_close(losses, model(*given), rtol=1e-2, atol=1e-6, check_device=False)
    assert all(one.isfinite().all() for one in torch.autograd.grad(losses["loss"], [*on_gpu.parameters()]))


@pytest.mark.gpu
def test_a_captured_step_has_the_gradients_of_an_eager_one(model, monkeypatch):
    images, boxes, labels = (one.cuda() for one in scene(model, [[30, 22, 50, 19, 0.3], [90, 70, 20, 30, 1]]))
    batch = {"images": images.new_empty(2, 192, 256, 3).random_(256).byte(), "boxes": boxes, "labels": labels}
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    with training_stream(images.device):
        on_gpu = deepcopy(model).to(images.device, memory_format=torch.channels_last)
        with training("rotated", on_gpu, batch, ema=0.9) as step:
            values = [step(0.0).clone() for _ in range(5)]
    assert len(replays) == 3 and values[0].min() > 0
    assert_close(values[1:], values[:1] * 4, rtol=2e-2, atol=0)


@pytest.mark.gpu
def test_a_captured_prediction_is_the_eager_one(model):
    on_gpu, images = deepcopy(model).cuda().eval(), torch.randn(2, 3, 192, 256, device="cuda")
    network = Network(on_gpu, Settings(), images.device)
    found = [network.graphs(network, images, score_threshold=0) for _ in range(4)]
    assert network.graphs._graphs and found[0].scores.any()
    assert_close(found[3], found[0], rtol=0, atol=0)
