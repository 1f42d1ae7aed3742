"""SyncBatchNorm in one process, and converting models to it."""

import copy
import inspect
from unittest import mock

import pytest
import torch
from torch import nn

from surefoot import InputError
from surefoot.nn import SyncBatchNorm

convert = SyncBatchNorm.convert_sync_batchnorm
OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]


def test_takes_the_arguments_of_torch():
    ours, theirs = (
        [(name, parameter.default) for name, parameter in inspect.signature(kind).parameters.items()]
        for kind in (SyncBatchNorm, nn.SyncBatchNorm)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_alone_it_is_batch_norm_bit_for_bit(options, device):
    ours, theirs = SyncBatchNorm(3, **options).to(device), nn.BatchNorm2d(3, **options).to(device)
    with mock.patch("surefoot.nn._sync_batch_norm.normalize_joined", side_effect=AssertionError):
        for training in (True, True, False):
            values = torch.randn(2, 3, 4, 5, device=device)
            assert torch.equal(ours.train(training)(values), theirs.train(training)(values))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_value_gives_the_bias(dtype, device):
    layer = SyncBatchNorm(65).to(device)
    nn.init.normal_(layer.bias)
    values = torch.randn(1, 65, 1, 1, device=device, dtype=dtype, requires_grad=True)
    output = layer(values)
    output.sum().backward()
    assert torch.equal(output.flatten(), layer.bias.to(dtype))
    assert not values.grad.any() and not layer.weight.grad.any()
    assert (layer.bias.grad == 1).all() and (layer.running_var == 1).all()
    torch.testing.assert_close(layer.running_mean, 0.1 * values.detach().flatten().float())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_empty_batch_changes_nothing(options, device):
    layer = SyncBatchNorm(3, **options).to(device)
    layer(torch.randn(4, 3, 2, device=device))
    before = copy.deepcopy(layer.state_dict())
    values = torch.empty(0, 3, 2, device=device, requires_grad=True)
    layer(values).sum().backward()
    assert values.grad.shape == values.shape
    assert not any(parameter.grad.any() for parameter in layer.parameters())
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_one_layer_takes_a_batch_and_then_one_value_before_backward():
    layer = SyncBatchNorm(3)
    (layer(torch.randn(4, 3)).sum() + layer(torch.randn(1, 3)).sum()).backward()
    assert layer.bias.grad.tolist() == [5, 5, 5]


def test_statistics_are_never_read_on_the_host():
    layer = SyncBatchNorm(3, momentum=None, device="meta")  # reading a meta tensor raises
    layer(torch.empty(1, 3, device="meta")).sum().backward()
    assert layer.weight.grad.shape == (3,)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.zeros(3), "is 1D"),
        (torch.zeros(2, 3, 1, 1, 1, 1), "is 6D"),
        (torch.zeros(2, 4, 5), "has 4 channels, but the layer has 3"),
        (torch.zeros(0, 4), "has 4 channels"),
        (torch.zeros(2, 8, 8, 3), "movedim"),
        (torch.zeros(2, 3, dtype=torch.uint8), "must be floating-point"),
    ],
)
def test_bad_input_is_named(values, message, training):
    layer = SyncBatchNorm(3).train(training)
    with pytest.raises(InputError, match=message):
        layer(values)
    assert layer.num_batches_tracked == 0


def test_conversion_keeps_tensors_modes_and_sharing():
    shared, frozen = nn.BatchNorm1d(3, eps=1e-3, momentum=None), nn.BatchNorm1d(3).requires_grad_(False)
    bare = nn.SyncBatchNorm(3, affine=False, track_running_stats=False)
    model = nn.Sequential(shared, nn.Sequential(frozen.eval(), bare), shared)
    before, group = model.state_dict(keep_vars=True), object()

    assert convert(model, group) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    layers = [model[0], *model[1]]
    assert all(type(layer) is SyncBatchNorm and layer.process_group is group for layer in layers)
    assert [layer.training for layer in layers] == [True, False, True]
    assert model[2] is model[0] and (model[0].eps, model[0].momentum) == (1e-3, None)
    assert not model[1][0].weight.requires_grad


def test_conversion_keeps_the_activation_of_timm_layers():
    from timm.layers import BatchNormAct2d

    original = BatchNormAct2d(3, act_layer=nn.Hardswish, drop_layer=lambda: nn.Dropout(0.5))
    converted = convert(convert(copy.deepcopy(original)))
    values, outputs = torch.randn(2, 3, 4, 4), []
    for layer in (original, converted):
        torch.manual_seed(0)
        outputs.append(layer(values))
    assert isinstance(converted, SyncBatchNorm)
    assert torch.equal(*outputs)


def test_conversion_refuses_what_it_would_break_and_changes_nothing():
    gated = nn.BatchNorm2d(3)
    gated.gate = nn.Sigmoid()
    for layer, message in ((gated, r"'1' has submodules \(gate\)"), (nn.LazyBatchNorm2d(), "not seen")):
        model = nn.Sequential(nn.BatchNorm2d(3), layer)
        with pytest.raises(InputError, match=message):
            convert(model)
        assert type(model[0]) is nn.BatchNorm2d


@pytest.mark.gpu
def test_a_cumulative_average_replays_in_a_cuda_graph():
    ours, theirs = SyncBatchNorm(3, momentum=None).cuda(), nn.BatchNorm1d(3, momentum=None).cuda()
    values, graph = torch.randn(8, 3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            output = ours(values)
        for _ in range(3):
            values.normal_()
            graph.replay()
            torch.testing.assert_close(output, theirs(values), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
