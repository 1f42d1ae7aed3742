"""The two passes, for callers that have checked their shapes and bring their own autograd."""

from functools import partial

import torch
from torch import Tensor

from surefoot._runtime.arguments import bad_argument
from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.faults import Fault
from surefoot._runtime.internals import times_changed
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.errors import InputError

OP = "ms_deform_attn"
_last_checked: list[tuple[object, ...]] = [(None, None, None)]


def _empty_output(
    value: Tensor, _shapes: Tensor, _starts: Tensor, _locations: Tensor, weights: Tensor
) -> Tensor:
    batch, _, heads, channels = value.shape
    return value.new_empty((batch, weights.shape[1], heads * channels))


@operator(fake=_empty_output, reads_values=True)
def deform_attn(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """A level that does not lie within `value` is always harmless."""
    device, keys = kernels(__package__, value), value.shape[1]
    levels = shapes.contiguous(), starts.contiguous()
    # Every layer of a model passes the same two tensors, so only the first waits for the verdict.
    state, last = (keys, times_changed(shapes), times_changed(starts)), _last_checked[0]
    if last[0] is not shapes or last[1] is not starts or last[2] != state:
        run_checked(device.check_levels, value.device, partial(_explain, keys), *levels, keys)
        _last_checked[0] = shapes, starts, state
    output = _empty_output(value, shapes, starts, locations, weights)
    if not (value.numel() and weights.numel()):
        return output.zero_()
    device.attend(value.contiguous(), *levels, locations.contiguous(), weights.contiguous(), output)
    return output


def _empty_gradients(
    value: Tensor, _shapes: Tensor, _starts: Tensor, locations: Tensor, weights: Tensor, _gradient: Tensor
) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in (value, locations, weights))


@operator(fake=_empty_gradients)
def deform_attn_backward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    value, locations, weights = value.contiguous(), locations.contiguous(), weights.contiguous()
    to_value = torch.zeros_like(value, dtype=arithmetic_dtype(value))
    to_locations, to_weights = torch.empty_like(locations), torch.empty_like(weights)
    fill_gradients(value, shapes, starts, locations, weights, gradient, to_value, to_locations, to_weights)
    return to_value if to_value.dtype == value.dtype else to_value.to(value.dtype), to_locations, to_weights


def fill_gradients(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, gradient: Tensor,
    to_value: Tensor, to_locations: Tensor, to_weights: Tensor,
) -> None:  # fmt: skip
    """Add to `to_value`, which has the arithmetic's dtype, and set the other two. All are contiguous."""
    if value.numel() and weights.numel():
        given = [each.contiguous() for each in (value, shapes, starts, locations, weights, gradient)]
        kernels(__package__, value).attend_backward(*given, to_value, to_locations, to_weights)
    else:
        to_locations.zero_()
        to_weights.zero_()


def _explain(keys: int, fault: Fault) -> InputError:
    allowed = f"at least 1 x 1, and within the {keys} rows of value"
    hint = "Check spatial_shapes and level_start_index against the maps that were flattened."
    return bad_argument(
        OP, f"level {fault.position}", f"misplaced, ending at row {fault.value}", allowed, hint
    )
