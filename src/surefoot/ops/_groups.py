"""Rows that share a number or a cell, in plain torch."""

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, INTEGERS, check_devices, check_tensor
from surefoot.errors import InputError
from surefoot.ops._segments import segment_reduce, segment_repeat


def ranks_in_groups(groups: Tensor) -> Tensor:
    """For each of `(N,)` integers, how many equal ones come before it."""
    ordered, order = groups.sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device).sub_(torch.searchsorted(ordered, ordered))
    return torch.empty_like(ranks).scatter_(0, order, ranks)


def sum_runs_into_grid(
    op: str, values: Tensor, cells: Tensor, starts: Tensor, grid: tuple[int, ...]
) -> Tensor:
    """`(*grid, C)` zeros, but for the sum of each run of `(N, C)` values in its one of `(R, axes)` cells."""
    check_tensor(op, "x", values, ("N", "C"), FLOATS)
    check_tensor(op, "cells", cells, (starts.shape[0], len(grid)), INTEGERS)
    check_devices(op, x=values, cells=cells, starts=starts)
    sums = segment_reduce(values, _bounds(starts, len(values)), "sum")
    outside = ((cells < 0) | (cells >= cells.new_tensor(grid))).any(1)
    if outside.any():
        cell = cells[outside][0].tolist()
        hint = "Drop the points that lie outside the grid first."
        raise InputError(f"the cell {cell} is outside the grid {grid}", source=op, value=cell, hint=hint)
    return values.new_zeros(*grid, values.shape[1]).index_put_(cells.unbind(1), sums)


def repeat_over_runs(grid: Tensor, cells: Tensor, starts: Tensor, rows: int) -> Tensor:
    """The gradient of `sum_runs_into_grid`."""
    return segment_repeat(grid[cells.unbind(1)], _bounds(starts, rows), rows)


def _bounds(starts: Tensor, rows: int) -> Tensor:
    return torch.nn.functional.pad(starts, (0, 1), value=rows)
