"""Blocks give the same results on the kernels that train them as on torch's operators."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from surefoot._runtime import declare
from surefoot.models.layers import ConvNorm, _blocks, _conv_norm, _dilated
from surefoot.models.layers._fusing import fuse_norms
from surefoot.nn import BatchNormAct, _batch_norm_act
from surefoot.ops import _pointwise


def inverted_residual(size, stride):
    from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite

    excite = partial(SqueezeExcite, gate_layer="hard_sigmoid", force_act_layer=nn.ReLU)
    block = InvertedResidual(
        8, 8, size, stride, pad_type="same", exp_ratio=3, act_layer=nn.Hardswish, se_layer=excite
    )
    fuse_norms(block)
    return _dilated.LeanInvertedResidual(block)


BLOCKS = [
    (32, lambda: nn.Sequential(*(_dilated.LeanBottleneck(32, 8, norm_layer=BatchNormAct) for _ in range(2)))),
    (8, partial(inverted_residual, 3, 2)),
    (3, partial(ConvNorm, 3, 16, 3, stride=2)),
]


def check_blocks(device):
    """In float32, which the kernels get only here."""
    if declare.kernels("surefoot.ops._pointwise", torch.empty(0, device=device)).__name__.endswith("cpu"):
        pytest.skip("the CPU trains on torch's operators")
    for channels, make in BLOCKS:
        torch.manual_seed(0)
        fused = make().to(device, memory_format=torch.channels_last)
        _blocks.use_own_depthwise_kernel(fused)
        plain = copy.deepcopy(fused).to("cpu", torch.float64)
        x = torch.randn(2, channels, 4, 6).contiguous(memory_format=torch.channels_last)
        expected = results(plain, x.double())
        with pytest.MonkeyPatch.context() as patch, torch.backends.cudnn.flags(allow_tf32=False):
            patch.setattr(_batch_norm_act, "_has_kernel", lambda *_: True)
            patch.setattr(_conv_norm, "_LEAST_TO_WIDEN", 0)
            patch.setattr(_pointwise, "is_in_own_step", lambda: True)
            for module in (_conv_norm, _dilated):
                patch.setattr(module, "kernel_dtype", lambda *_: torch.float32)
            actual = results(fused, x.to(device))
        torch.testing.assert_close(
            actual, expected, check_dtype=False, check_device=False, atol=2e-4, rtol=1e-3
        )


def results(block, x):
    leaves = [*block.parameters(), *([] if x.shape[1] == 3 else [x.detach().requires_grad_()])]
    output = block(x if x.shape[1] == 3 else leaves[-1])
    gradient = torch.arange(output.numel()).view(output.shape).sin().to(output)
    return output, torch.autograd.grad(output, leaves, gradient), list(block.buffers())


def test_blocks(anywhere):
    anywhere(check_blocks)
