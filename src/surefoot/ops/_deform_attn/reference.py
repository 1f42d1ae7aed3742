"""The definition of multi-scale deformable attention."""

import torch
from torch import Tensor


def ms_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    output = value.new_zeros(*weights.shape[:3], value.shape[3], dtype=torch.float64)
    for level, (height, width, start) in enumerate(torch.column_stack([shapes, starts]).tolist()):
        maps = value[:, start : start + height * width].unflatten(1, (height, width)).double()
        x, y = locations[:, :, :, level].double().nan_to_num(-9, -9, -9).unbind(-1)
        across, down = _tents(x, width), _tents(y, height)
        shares = weights[:, :, :, level].double()
        output = output + torch.einsum("byxhc,bqhpy,bqhpx,bqhp->bqhc", maps, down, across, shares)
    return output.flatten(2)


def _tents(places: Tensor, size: int) -> Tensor:
    """Each cell's share in each place."""
    return (1 - (places[..., None] * size - 0.5 - torch.arange(size)).abs()).clamp(min=0)
