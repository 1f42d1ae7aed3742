"""PSPNet's pyramid pools to 1 x 1, where a small batch once ended in a SyncBN assert with no cause given."""

import pytest
import torch
from torch import nn

from surefoot import InputError
from surefoot.nn import SyncBatchNorm
from tests.ranks import run_on_ranks

SPLITS = [(2, 2), (3, 1), (1, 1), (0, 3), (3, 0), (1, 0), (0, 0)]


def pooled_branch(device):
    torch.manual_seed(0)
    layers = nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 65, 1, bias=False), SyncBatchNorm(65), nn.SiLU(True)
    return nn.Sequential(*layers).to(device, torch.float64, memory_format=torch.channels_last)


def images(count, device):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, 3, 6, 6, generator=generator, dtype=torch.float64).to(device)


def train_on(model, batch, loss_scale=1):
    model.zero_grad()
    output = model(batch)
    (output.sum() * loss_scale).backward()
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    return output.detach(), gradients, [buffer.clone() for buffer in model.buffers()]


def train_on_every_split(rank, device):
    model = nn.parallel.DistributedDataParallel(pooled_branch(device))
    return [train_on(model, images(sum(split), device).split(split)[rank], loss_scale=2) for split in SPLITS]


def test_two_cpu_ranks_match_one_process_however_the_batch_is_split():
    results, alone = run_on_ranks(train_on_every_split, 2), pooled_branch("cpu")
    for step, split in enumerate(SPLITS):
        output, gradients, statistics = train_on(alone, images(sum(split), "cpu"))
        for rank, own_output in enumerate(output.split(split)):
            torch.testing.assert_close(results[rank][step], (own_output, gradients, statistics))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_one_process_trains_on_a_tiny_batch(count, device):
    output, gradients, statistics = train_on(pooled_branch(device), images(count, device))
    assert output.shape == (count, 65, 1, 1)
    assert all(tensor.isfinite().all() for tensor in (output, *gradients, *statistics))


def test_a_refusal_gives_its_cause_and_the_device_stays_usable(device):
    layer = SyncBatchNorm(64).to(device)
    with pytest.raises(InputError, match="has 65 channels, but the layer has 64"):
        layer(torch.ones(2, 65, 1, 1, device=device))
    assert layer(torch.randn(2, 64, 1, 1, device=device)).isfinite().all()
