"""The layers that save time or memory equal their plain forms."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from timm.models.resnet import Bottleneck
from torch.testing import assert_close

from surefoot.models._families.lraspp import SkipFusion
from surefoot.models.layers._blocks import ConvNorm, spatial_mean
from surefoot.models.layers._dilated import LeanBottleneck, LeanInvertedResidual
from surefoot.models.layers._heads import ChannelDropout
from surefoot.models.layers._necks import GRIDS, PyramidPooling
from surefoot.nn import BatchNormAct, SyncBatchNorm


def enlarge(x, like):
    return F.interpolate(x, like.shape[2:], mode="bilinear")


def assert_same_with_gradients(actual, expected, leaves):
    assert_close(actual, expected)
    gradient = torch.randn_like(expected)
    assert_close(
        torch.autograd.grad(actual, leaves, gradient), torch.autograd.grad(expected, leaves, gradient)
    )


@pytest.mark.parametrize("input_first", [True, False])
@pytest.mark.parametrize("size", [(1, 1), (2, 5), (13, 8)])
def test_pyramid_pooling(size, input_first, device):
    pyramid = PyramidPooling(6, 4, 5, input_first=input_first).to(device, torch.float64)
    x = torch.randn(3, 6, *size, dtype=torch.float64, device=device, requires_grad=True)
    levels = zip(pyramid.branches, GRIDS, strict=True)
    pooled = [enlarge(branch(F.adaptive_avg_pool2d(x, grid)), x) for branch, grid in levels]
    expected = pyramid.merge(torch.cat([x, *pooled] if input_first else [*pooled, x], dim=1))
    assert_same_with_gradients(pyramid(x), expected, [x, *pyramid.parameters()])


def test_skip_fusion():
    fusion = SkipFusion(3, 4).double()
    x = torch.randn(2, 128, 3, 4, dtype=torch.float64, requires_grad=True)
    skip = torch.randn(2, 3, 5, 8, dtype=torch.float64, requires_grad=True)
    expected = fusion.merge(torch.cat([enlarge(x, skip), fusion.project(skip)], dim=1))
    assert_same_with_gradients(fusion(x, skip), expected, [x, skip, *fusion.parameters()])


def test_spatial_mean():
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    assert_same_with_gradients(spatial_mean(x), x.mean((2, 3), keepdim=True), [x])


def bottlenecks():
    plain = Bottleneck(32, 8, norm_layer=SyncBatchNorm)
    lean = LeanBottleneck(32, 8, norm_layer=SyncBatchNorm)
    lean.load_state_dict(plain.state_dict())
    return lean, plain, ["bn3"]


def inverted_residuals():
    excite = partial(SqueezeExcite, gate_layer="hard_sigmoid")
    plain = SyncBatchNorm.convert_sync_batchnorm(InvertedResidual(32, 32, exp_ratio=3, se_layer=excite))
    return LeanInvertedResidual(copy.deepcopy(plain)), plain, ["bn1", "conv_pwl"]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("blocks", [bottlenecks, inverted_residuals])
def test_lean_blocks_free_their_wide_maps_and_change_nothing(blocks, autocast, device):
    torch.manual_seed(0)
    lean, plain, readers = blocks()
    x = torch.randn(2, 32, 5, 6, device=device).contiguous(memory_format=torch.channels_last)
    x = x.bfloat16() if autocast else x

    def step(block):
        wide = []
        block.to(device, memory_format=torch.channels_last)
        for reader in map(block.get_submodule, readers):
            reader.register_forward_pre_hook(lambda _, x: wide.append(weakref.ref(x[0].untyped_storage())))
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            output = block(x)
        kept = [storage() is not None for storage in wide]
        output.float().square().sum().backward()
        return kept, [output, *(parameter.grad for parameter in block.parameters()), *block.buffers()]

    (lean_kept, actual), (plain_kept, expected) = step(lean), step(plain)
    assert all(plain_kept) and not any(lean_kept)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["0.bn", "0.relu", "1.act1"])
def test_hooks_see_what_they_would_without_fusing(name):
    blocks = torch.nn.Sequential(ConvNorm(3, 32, 1), LeanBottleneck(32, 8, norm_layer=BatchNormAct))
    x, seen = torch.randn(2, 3, 4, 4), []
    expected = blocks(x)
    blocks.get_submodule(name).register_forward_hook(lambda _, __, output: seen.append(output.min().item()))
    assert_close(blocks(x), expected)
    assert len(seen) == 1 and (seen[0] < 0) == (name == "0.bn")


def test_channel_dropout_drops_whole_channels_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout = ChannelDropout(0.2)
    dropped = dropout(torch.ones(50, 100, 2, 3))
    assert dropped.unique().tolist() == [0, 1.25]
    assert torch.equal(dropped.amin((2, 3)), dropped.amax((2, 3)))
    assert dropped.mean().item() == pytest.approx(1, abs=0.03)
    assert dropout.eval()(torch.ones(50, 100, 2, 3)).eq(1).all()


def test_channel_dropout_does_not_depend_on_the_number_of_ranks(monkeypatch):
    def dropped(batch):
        torch.manual_seed(0)
        return ChannelDropout(0.5)(torch.ones(batch, 7, 1, 1))

    joined = dropped(6)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)
    for rank, expected in enumerate(joined.chunk(3)):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        assert torch.equal(dropped(2), expected)
