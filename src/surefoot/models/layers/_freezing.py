"""Batch norm with fixed statistics, folded into the convolution before it where it can be.

Folding scales the weights instead of the map, which spares backward a pass over the map, and its memory.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from surefoot._runtime.internals import convolve_with


class Wiring:
    """How a backbone's layers are joined, from the autograd graph of a trial run. Gradients must be enabled.

    Attributes:
        outputs: What it gave.
        conv_before: The convolution that feeds each batch norm, where each serves only the other.
        first_weights: Those of the convolutions that no parameter comes before.
    """

    def __init__(self, backbone: nn.Module, image: Tensor) -> None:
        self.first_weights: set[Tensor] = set()
        calls: Counter[nn.Module] = Counter()
        made_by: dict[Any, nn.Conv2d] = {}
        fed_by: dict[nn.Module, Any] = {}

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            calls[layer] += 1
            if isinstance(layer, nn.Conv2d):
                made_by[output.grad_fn] = layer
                if not inputs[0].requires_grad:
                    self.first_weights.add(layer.weight)
            else:
                fed_by[layer] = inputs[0].grad_fn

        with ExitStack() as hooks:
            for layer in backbone.modules():
                if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                    hooks.enter_context(layer.register_forward_hook(note))
            self.outputs: Sequence[Tensor] = backbone(image)
        readers = _readers(self.outputs)
        self.conv_before = {
            norm: made_by[node]
            for norm, node in fed_by.items()
            if node in made_by and readers[node] == calls[norm] == calls[made_by[node]] == 1
        }


def parameters_behind(outputs: Sequence[Tensor]) -> set[Tensor]:
    return {node.variable for node in _readers(outputs) if hasattr(node, "variable")}


def _readers(outputs: Sequence[Tensor]) -> Counter[Any]:
    """How often the result of each node behind `outputs` is used."""
    readers: Counter[Any] = Counter()
    waiting = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None:
            readers[node] += 1
            if readers[node] == 1:
                waiting += [earlier for earlier, _ in node.next_functions]
    return readers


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
        return convolve_with(self, x, self.weight * scale.view(-1, 1, 1, 1), bias)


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
