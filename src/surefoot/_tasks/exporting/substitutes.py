"""Other forms of the layers and functions that torch's exporter cannot take, or is slow over."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import Tensor, nn
from torch.onnx.ops import symbolic
from torch.overrides import TorchFunctionMode

from surefoot._tasks.exporting.script import OPSET
from surefoot.models.layers._blocks import Exact
from surefoot.models.layers._postprocessing import first


def traceable(model: nn.Module) -> nn.Module:
    """A copy, with its layers replaced."""
    copy: Any = deepcopy(model)
    for layer in copy.modules():
        if isinstance(layer, Exact):  # ONNX cannot read integers' bits as floats.
            layer.bits = layer()
            vars(layer)["forward"] = partial(getattr, layer, "bits")
        is_same = isinstance(layer, Conv2dSame) or getattr(layer, "pads_same", False)
        if is_same and layer.stride == (2, 2) and layer.dilation == (1, 1) and layer.kernel_size[0] % 2:
            vars(layer)["forward"] = partial(_halve_with_same_padding, layer)
    return copy.to(memory_format=torch.contiguous_format).requires_grad_(False)


def _halve_with_same_padding(layer: Any, x: Tensor) -> Tensor:
    """TensorFlow's padding, with a constant total. The usual formula takes the exporter minutes."""
    reach, across, down = layer.kernel_size[0] // 2, 1 - x.shape[3] % 2, 1 - x.shape[2] % 2
    x = F.pad(x, (reach - across, reach + across, reach - down, reach + down))
    return F.conv2d(x, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups)


class Substituting(TorchFunctionMode):
    """Replaces functions. A substitute returns None to leave a call to torch."""

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = _SUBSTITUTES[function](*args, **kwargs or {}) if function in _SUBSTITUTES else None
        return function(*args, **kwargs or {}) if result is None else result


def _batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor | None:  # fmt: skip
    """As one node. To find the result's shape, torch would work through the arithmetic three times."""
    if training or weight is None or bias is None:
        return None
    inputs = [input, weight, bias, running_mean, running_var]
    return symbolic(
        "BatchNormalization", inputs, {"epsilon": eps}, dtype=input.dtype, shape=input.shape, version=OPSET
    )


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor | None:
    """torch's own silently fixes the sizes at the example's."""
    if dim is None:
        return None
    shape = [
        theirs if isinstance(ours, int) and ours == 1 else ours
        for ours, theirs in zip(input.shape, indices.shape, strict=True)
    ]
    shape[dim] = -1
    return input.expand(shape).gather(dim, indices.expand(shape))


def _first(values: Tensor, most: Any) -> Tensor | None:
    """Reasoning about nested minima of sizes would take most of a detector's export."""
    return None if isinstance(most, int) and isinstance(values.shape[1], int) else first_columns(values, most)


@torch.library.custom_op("_surefoot_export::first_columns", mutates_args=())
def first_columns(values: Tensor, most: int) -> Tensor:
    return values[:, :most].clone()


@first_columns.register_fake
def _any_number_of_columns(values: Tensor, most: int) -> Tensor:
    """The bounds only settle the checks that tracing meets. The file holds none of them."""
    columns = torch.library.get_ctx().new_dynamic_size(min=2, max=2**22)
    return values.new_empty(values.shape[0], columns, *values.shape[2:])


_SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    first: _first,
    F.batch_norm: _batch_norm,
    torch.take_along_dim: _take_along_dim,
    Tensor.take_along_dim: _take_along_dim,
}
