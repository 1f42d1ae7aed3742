"""Batch norm with fixed statistics, folded into the convolution before it where it can be.

Folding scales the weights instead of the map, which spares backward a pass over the map, and its memory.
"""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn


class FrozenNorm(nn.Module):
    """Stands in for a batch norm, with its tensors and any activation that timm put inside it."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm2d, folded: bool) -> None:
        super().__init__()
        self.eps, self.folded = norm.eps, folded
        self.weight, self.bias = norm.weight.requires_grad_(False), norm.bias.requires_grad_(False)
        for name, buffer in norm.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self.drop, self.act = getattr(norm, "drop", nn.Identity()), getattr(norm, "act", nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        if not self.folded:
            x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return self.act(self.drop(x))


class FoldedConv(nn.Conv2d):
    """A convolution that also does the work of the `FrozenNorm` after it."""

    norm: FrozenNorm

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        bias = norm.bias.addcmul(mean, scale, value=-1)
        return self._conv_forward(x, self.weight * scale.view(-1, 1, 1, 1), bias)


def freeze_norms(backbone: nn.Module, conv_before: Mapping[nn.Module, nn.Conv2d]) -> None:
    """Replace every batch norm. The state dict keeps its names."""
    for parent in list(backbone.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.BatchNorm2d) and layer.affine and layer.track_running_stats:
                conv = conv_before.get(layer)
                # Subclasses have a forward of their own, and so will a depthwise layer.
                folded = type(conv) is nn.Conv2d and conv.groups < conv.in_channels
                setattr(parent, name, frozen := FrozenNorm(layer, folded))
                if folded and conv is not None:
                    conv.__class__ = FoldedConv
                    vars(conv)["norm"] = frozen  # Not as a submodule, or its tensors would be stored twice.
