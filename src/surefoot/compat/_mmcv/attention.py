"""Multi-scale deformable attention on torch's `grid_sample`, a level at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, INTEGERS, bad_argument, check_devices, check_tensor
from surefoot._runtime.layout import arithmetic_dtype

_OP = "ms_deform_attn"
_SAMPLING = (0, 0, False)  # Bilinear, with zeros outside, and corners not aligned.


@torch.no_grad()
def ms_deform_attn_forward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor, sampling_locations: Tensor,
    attention_weights: Tensor, im2col_step: int,
) -> Tensor:  # fmt: skip
    given = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    _check(*given)
    (batch, _, heads, channels), (_, queries, _, levels, points) = value.shape, attention_weights.shape
    terms = value.new_empty((batch * heads, channels, queries, levels, points), dtype=arithmetic_dtype(value))
    for level, (_, maps, grid, weights) in enumerate(_levels(*given)):
        torch.mul(torch.grid_sampler_2d(maps, grid, *_SAMPLING), weights, out=terms[:, :, :, level])
    output = value.new_empty(batch, queries, heads * channels)
    return output.copy_(terms.flatten(3).sum(3).view(batch, heads * channels, queries).mT)


@torch.no_grad()
def ms_deform_attn_backward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor, sampling_locations: Tensor,
    attention_weights: Tensor, grad_output: Tensor, grad_value: Tensor, grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor, im2col_step: int,
) -> None:  # fmt: skip
    given = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    batch, _, heads, channels = value.shape
    incoming = _by_head(grad_output.to(arithmetic_dtype(value)).unflatten(2, (heads, channels))).mT[..., None]

    def by_query(gradient: Tensor) -> Tensor:
        return gradient.unflatten(0, (batch, heads)).transpose(1, 2)

    for level, (cells, maps, grid, weights) in enumerate(_levels(*given)):
        samples = torch.grid_sampler_2d(maps, grid, *_SAMPLING)
        grad_attn_weight[:, :, :, level] = by_query(samples.mul_(incoming).sum(1))
        to_maps, to_grid = torch.ops.aten.grid_sampler_2d_backward(
            torch.mul(incoming, weights, out=samples), maps, grid, *_SAMPLING, (True, True)
        )
        grad_value[:, cells] += by_query(to_maps.flatten(2).mT)
        grad_sampling_loc[:, :, :, level] = by_query(to_grid.mul_(2))


def _levels(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each level's rows of `value`, and with the heads in the batch its maps, its grid and its weights."""
    real = arithmetic_dtype(value)
    for level, (height, width, start) in enumerate(torch.column_stack([shapes, starts]).tolist()):
        if min(height, width) < 1 or not 0 <= start <= value.shape[1] - height * width:
            shown = f"{height} x {width} from row {start}"
            raise bad_argument(_OP, f"level {level}", shown, f"within the {value.shape[1]} rows of value")
        cells = slice(start, start + height * width)
        maps = value[:, cells].to(real).permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, (height, width))
        grid = _by_head(2 * locations[:, :, :, level].to(real) - 1)
        yield cells, maps, grid, _by_head(weights[:, :, :, level].to(real))[:, None]


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _check(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> None:
    check_tensor(_OP, "value", value, ("B", "keys", "heads", "C"), FLOATS)
    check_tensor(_OP, "spatial_shapes", shapes, ("levels", 2), INTEGERS)
    check_tensor(_OP, "level_start_index", starts, (len(shapes),), INTEGERS)
    each = (len(value), "queries", value.shape[2], len(shapes), "points")
    check_tensor(_OP, "attention_weights", weights, each, FLOATS)
    check_tensor(_OP, "sampling_locations", locations, (*weights.shape, 2), FLOATS)
    check_devices(_OP, value=value, sampling_locations=locations, attention_weights=weights)
