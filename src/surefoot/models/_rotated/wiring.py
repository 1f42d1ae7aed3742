"""How a backbone's layers are joined, read from the autograd graph of one trial run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn


class Wiring:
    """Runs `backbone` on `image`, which needs gradients to be enabled.

    Attributes:
        outputs: What it gave.
        conv_before: The convolution that feeds each batch norm, where each serves only the other.
    """

    def __init__(self, backbone: nn.Module, image: Tensor) -> None:
        calls: Counter[nn.Module] = Counter()
        made_by: dict[Any, nn.Conv2d] = {}
        fed_by: dict[nn.Module, Any] = {}

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            calls[layer] += 1
            if isinstance(layer, nn.Conv2d):
                made_by[output.grad_fn] = layer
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
