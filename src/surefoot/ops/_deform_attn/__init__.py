"""Multi-scale deformable attention."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from surefoot._runtime.arguments import FLOATS, bad_argument, check_devices, check_tensor
from surefoot.ops._deform_attn.raw import OP, deform_attn, deform_attn_backward

_INDICES = (torch.int64, torch.int32)
_form = attrgetter("shape", "dtype", "device")
_last_forms: list[object] = []


def ms_deform_attn(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:  # fmt: skip
    """`(B, Q, heads * C)`: for each query and head, a weighted sum of bilinear samples from several maps.

    This is Deformable DETR's operator. The maps are zero outside, and a location that is not finite counts as
    outside. The floats may differ in dtype, and the result has `value`'s. On a GPU the gradient of `value` is
    summed with atomics, so its last bits vary.

    Args:
        value: `(B, K, heads, C)`, the cells of all levels, each level row by row.
        spatial_shapes: `(L, 2)` integers, each level's height and width.
        level_start_index: `(L,)` integers, where each level starts among the `K` cells.
        sampling_locations: `(B, Q, heads, L, P, 2)`, as `(x, y)` from 0 to 1 between a map's outer edges.
        attention_weights: `(B, Q, heads, L, P)`.

    Raises:
        InputError: A level does not lie within `value`.

    Example:
        >>> value = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)
        >>> middle, weight = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
        >>> ops.ms_deform_attn(value, torch.tensor([[1, 2]]), torch.tensor([0]), middle, weight)
        tensor([[[2.]]])
    """
    given = value, spatial_shapes, level_start_index, sampling_locations, attention_weights
    check_arguments(*given)
    return _Attend.apply(*given) if torch.is_grad_enabled() else deform_attn(*given)


def check_arguments(*given: Tensor) -> None:
    """A decoder's call lasts little longer than its checks, so forms that passed last time pass at once."""
    if torch.compiler.is_compiling() or set(map(type, given)) != {Tensor}:
        _check(*given)
    elif (forms := list(map(_form, given))) != _last_forms:
        _check(*given)
        _last_forms[:] = forms


def _check(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> None:
    check_tensor(OP, "value", value, ("B", "K", "heads", "C"), FLOATS)
    check_tensor(OP, "spatial_shapes", shapes, ("L", 2), _INDICES)
    (batch, keys, heads, _), levels = value.shape, shapes.shape[0]
    check_tensor(OP, "level_start_index", starts, (levels,), _INDICES)
    check_tensor(OP, "attention_weights", weights, (batch, "Q", heads, levels, "P"), FLOATS)
    check_tensor(OP, "sampling_locations", locations, (*weights.shape, 2), FLOATS)
    check_devices(
        OP, value=value, spatial_shapes=shapes, level_start_index=starts, sampling_locations=locations,
        attention_weights=weights,
    )  # fmt: skip
    if keys >= 2**27:
        raise bad_argument(OP, "value", f"of {keys} cells", "of fewer than 2**27")


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> Tensor:
        ctx.save_for_backward(*given)
        return deform_attn(*given)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        to_value, to_locations, to_weights = deform_attn_backward(*ctx.saved_tensors, gradient)
        return to_value, None, None, to_locations, to_weights
