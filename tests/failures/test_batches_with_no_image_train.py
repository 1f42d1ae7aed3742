"""DeepViewAgg on KITTI-360 once stopped at a batch in which no camera saw anything."""

import pytest
import torch
from torch import nn

from tests.models.views import CLASSES, batch, tiny
from tests.ranks import run_on_ranks

# A sample is its voxels' numbers of views, and its number of images.
SEEN, NO_IMAGE, NO_VOXELS = ([2, 0, 1, 3] * 6, 2), ([0] * 20, 0), ([], 0)
SPLITS = {
    "the second has no image": (SEEN, NO_IMAGE),
    "the first has no image": (NO_IMAGE, SEEN),
    "neither has an image": (NO_IMAGE, NO_IMAGE),
    "an image that sees nothing": (([0] * 9, 1), NO_IMAGE),
    "one has no voxels": (NO_VOXELS, SEEN),
    "one voxel and one view": (([1], 1), NO_VOXELS),
    "nothing": (NO_VOXELS, NO_VOXELS),
}


def train_on(model, inputs, loss_scale=1):
    model.zero_grad()
    logits = model(*inputs)
    (logits.logsumexp(1).sum() * loss_scale).backward()
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    return logits.detach(), gradients, [buffer.clone() for buffer in model.buffers()]


def train_on_every_split(rank, device):
    model = nn.parallel.DistributedDataParallel(tiny().to(device, torch.float64))
    batches = (batch([split[rank]], device, torch.float64, first=rank) for split in SPLITS.values())
    return [train_on(model, inputs, loss_scale=2) for inputs in batches]


def assert_ranks_match_one_process(results):
    alone = tiny().double()
    for step, split in enumerate(SPLITS.values()):
        logits, gradients, statistics = train_on(alone, batch(split, dtype=torch.float64))
        for rank, own in enumerate(logits.split([len(counts) for counts, _ in split])):
            expected = own, gradients, statistics
            torch.testing.assert_close(
                results[rank][step], expected, check_device=False, rtol=1e-6, atol=1e-6
            )


def test_two_cpu_ranks_match_one_process_whichever_has_no_image():
    assert_ranks_match_one_process(run_on_ranks(train_on_every_split, 2))


@pytest.mark.gpu
def test_two_gpu_ranks_match_one_process_whichever_has_no_image():
    assert_ranks_match_one_process(run_on_ranks(train_on_every_split, 2, device="cuda", timeout=240))


@pytest.mark.parametrize("name", ["sparse_unet", "deepviewagg"])
def test_one_process_trains_on_each_of_them(name, device):
    model = tiny(name).to(device)
    for split in SPLITS.values():
        voxels, *views = batch(split, device)
        logits, gradients, statistics = train_on(
            model, (voxels, *views) if name == "deepviewagg" else (voxels,)
        )
        assert logits.shape == (len(voxels.coords), CLASSES)
        assert all(tensor.isfinite().all() for tensor in (logits, *gradients, *statistics))


def test_no_image_is_the_same_as_images_that_see_nothing(device):
    model, (voxels, images, mapping) = tiny().to(device).eval(), batch([([0] * 9, 1)], device)
    assert torch.equal(model(voxels), model(voxels, images, mapping))
