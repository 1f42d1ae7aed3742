"""BatchNormAct beside torch's layers. On the CPU, `count` is what takes it through the fused operator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from surefoot import InputError
from surefoot.nn import BatchNormAct, SyncBatchNorm
from tests.nn.joined_batch import channels_last


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("relu", {}),
        ("hardswish", {"momentum": None}),
        ("silu", {"affine": False, "track_running_stats": False}),
    ],
)
def test_equals_torchs_layers_in_training_and_after(activation, options, counted, device):
    torch.manual_seed(0)
    ours = BatchNormAct(24, activation=activation, **options).to(device)
    theirs = nn.BatchNorm2d(24, **options).to(device, torch.float64)
    count = torch.tensor(3, device=device) if counted else None
    for training in (True, True, False):
        x, residual, gradient = (channels_last(torch.randn(3, 24, 9, 5, device=device) + 1) for _ in range(3))
        leaves = (x.requires_grad_(), residual.requires_grad_())
        actual = ours.train(training)(x, residual, count=count)
        expected = getattr(F, activation)(theirs.train(training)(x.double()) + residual)
        assert actual.is_contiguous(memory_format=torch.channels_last)
        assert_close(
            (actual, torch.autograd.grad(actual, (*leaves, *ours.parameters()), gradient)),
            (expected, torch.autograd.grad(expected, (*leaves, *theirs.parameters()), gradient.double())),
            check_dtype=False,
            atol=1e-4,
            rtol=1e-4,
        )
    assert_close(ours.state_dict(), theirs.state_dict(), check_dtype=False, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("real", [0, 1, 5])
def test_padding_is_as_if_it_were_not_there(real, device):
    padded, plain = BatchNormAct(3).to(device), SyncBatchNorm(3).to(device)
    x = torch.randn(8, 3, device=device)
    x[real:] = torch.nan
    output = padded(x, count=torch.tensor([real], device=device))
    assert_close(output, F.pad(plain(x[:real]), (0, 0, 0, 8 - real)))
    assert_close(padded.state_dict(), plain.state_dict())


def test_a_large_mean_and_an_outlier_cost_no_precision(device):
    x = torch.randn(100_000, 3, device=device) + 1e4
    x[-1, 0] = x[0, 1] = 0
    norm = BatchNormAct(3, momentum=1.0).to(device)
    first, second = (norm(x, count=torch.tensor(len(x), device=device)) for _ in range(2))
    assert_close(norm.running_var, x.double().var(0).float(), rtol=1e-3, atol=0)
    assert torch.equal(first, second)


def test_conversion_keeps_it_and_a_copy_is_one_too():
    norm = BatchNormAct(2, activation="relu")
    assert SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(norm))[0] is norm
    assert copy.deepcopy(norm)(torch.randn(9, 2)).min() == 0


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="activation is 'ReLU', but must be None or one of relu"):
        BatchNormAct(2, activation="ReLU")
    with pytest.raises(InputError, match=r"residual has shape \(1, 2\), but must have shape \(4, 2\)"):
        BatchNormAct(2)(torch.randn(4, 2), torch.randn(1, 2))
