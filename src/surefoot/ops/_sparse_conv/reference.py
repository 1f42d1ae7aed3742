"""The definitions, one offset at a time."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from surefoot.ops._coords.reference import coord_lookup, downsample_coords
from surefoot.ops._sparse_conv.plan import Grid, Window


def _shifts(window: Window) -> Tensor:
    offsets = torch.tensor(list(product([0], *map(range, window.size))))
    return offsets * torch.tensor([1, *window.dilation]) - torch.tensor([0, *window.padding])


def coarse_cells(fine: Tensor, window: Window, grid: Grid | None) -> Tensor:
    """With a grid, those of a regular convolution."""
    if grid is None:
        return downsample_coords(fine, window.stride)[0]
    moved, stride = (fine[:, None] - _shifts(window)).flatten(0, 1), torch.tensor([1, *window.stride])
    last = torch.tensor(grid) - 1 + torch.tensor([0, *window.padding]) - _shifts(window)[-1]
    return downsample_coords(
        moved[((moved % stride == 0) & (moved >= 0) & (moved <= last)).all(1)], window.stride
    )[0]


def _rows(fine: Tensor, coarse: Tensor, window: Window) -> Iterator[Tensor]:
    return (
        coord_lookup(coarse * torch.tensor([1, *window.stride]) + shift, fine) for shift in _shifts(window)
    )


def sparse_conv(
    features: Tensor, weight: Tensor, fine: Tensor, window: Window, transposed: bool, grid: Grid | None = None
) -> Tensor:
    coarse = coarse_cells(fine, window, grid)
    output = features.new_zeros(len(fine if transposed else coarse), weight.shape[2])
    for matrix, rows in zip(weight, _rows(fine, coarse, window), strict=True):
        (coarse_rows,) = (rows >= 0).nonzero(as_tuple=True)
        read, written = (coarse_rows, rows[coarse_rows]) if transposed else (rows[coarse_rows], coarse_rows)
        output = output.index_add(0, written, features[read] @ matrix)
    return output


def sparse_max_pool(features: Tensor, fine: Tensor, window: Window, grid: Grid) -> Tensor:
    rows = torch.stack(list(_rows(fine, coarse_cells(fine, window, grid), window)))
    return torch.nn.functional.pad(features, (0, 0, 0, 1), value=-torch.inf)[rows].max(0).values


def to_dense(features: Tensor, coords: Tensor, grid: Grid) -> Tensor:
    return features.new_zeros(*grid, features.shape[1]).index_put(coords.unbind(1), features).movedim(4, 1)
