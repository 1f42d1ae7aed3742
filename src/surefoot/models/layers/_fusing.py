"""Putting `BatchNormAct` to work in timm's models. Tensors keep their names. Importing this imports timm."""

from typing import Any

from timm.models import resnet
from torch import Tensor, nn

from surefoot._runtime.internals import has_hooks
from surefoot.models.layers._blocks import StemPool
from surefoot.models.layers._conv_norm import conv_norm_act, with_shortcut
from surefoot.nn import BatchNormAct, SyncBatchNorm
from surefoot.nn._batch_norm_act import is_observed
from surefoot.nn._sync_batch_norm import _SyncBatchNormAct

_NAMES = {nn.Identity: None, nn.ReLU: "relu", nn.ReLU6: "relu6", nn.Hardswish: "hardswish", nn.SiLU: "silu"}


def fuse_norms(backbone: nn.Module) -> None:
    """Make each batch norm a `BatchNormAct`, and give it the activation and residual that follow it."""
    SyncBatchNorm.convert_sync_batchnorm(backbone)
    layer: Any
    for layer in backbone.modules():
        kind = type(layer)
        if kind is SyncBatchNorm:
            layer.__class__, layer.activation = BatchNormAct, None
        elif kind is _SyncBatchNormAct and _is_nothing(layer.drop) and type(layer.act) in _NAMES:
            layer.__class__, layer.activation = BatchNormAct, _NAMES[type(layer.act)]
            del layer.drop, layer.act
        elif kind is nn.MaxPool2d:
            layer.__class__ = StemPool
        elif kind in _BLOCKS and _is_plain(layer):
            layer.__class__ = _BLOCKS[kind]


def _is_nothing(layer: nn.Module | None) -> bool:
    return layer is None or type(layer) is nn.Identity


def _is_plain(block: Any) -> bool:
    """Whether only a ReLU or the shortcut follows each norm."""
    activations = (getattr(block, name, block.act1) for name in ("act1", "act2", "act3"))
    extras = (block.drop_block, block.aa, block.se, block.drop_path)
    return all(type(each) is nn.ReLU for each in activations) and all(map(_is_nothing, extras))


def _shortcut(downsample: Any, x: Tensor) -> Tensor:
    if type(downsample) is nn.Sequential and len(downsample) == 2 and not has_hooks(downsample):
        return conv_norm_act(*downsample, x)  # type: ignore[call-arg]
    return x if downsample is None else downsample(x)


class FusedBasicBlock(resnet.BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        if is_observed(self.act1, self.act2):
            return super().forward(x)
        inner = conv_norm_act(self.conv1, self.bn1, x, "relu")
        shortcut = _shortcut(self.downsample, x)
        return conv_norm_act(self.conv2, self.bn2, inner, "relu", shortcut)


class FusedBottleneck(resnet.Bottleneck):
    lean = False

    def forward(self, x: Tensor) -> Tensor:
        if is_observed(self.act1, self.act2, self.act3):
            return super().forward(x)
        narrow, x = with_shortcut(self.conv1, self.bn1, x, "relu")
        narrow = conv_norm_act(self.conv2, self.bn2, narrow, "relu")
        shortcut = _shortcut(self.downsample, x)
        return conv_norm_act(self.conv3, self.bn3, narrow, "relu", shortcut, lean=self.lean)


_BLOCKS: dict[type, type] = {resnet.BasicBlock: FusedBasicBlock, resnet.Bottleneck: FusedBottleneck}
