"""Rows that share a number or a cell."""

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, INTEGERS, bad_argument, check_devices, check_tensor
from surefoot._runtime.declare import kernels
from surefoot.errors import InputError
from surefoot.ops import _direct
from surefoot.ops._segments import segment_reduce, segment_repeat


def fill_ranks(op: str, groups: Tensor, ranks: Tensor) -> None:
    """Number the rows that share a value of `(N,)` `groups` from 0: on a GPU, in any order."""
    check_tensor(op, "group_inds", groups, ("N",), INTEGERS)
    check_tensor(op, "output", ranks, groups.shape, INTEGERS)
    check_devices(op, group_inds=groups, output=ranks)
    if groups.shape[0]:
        least, most = torch.stack(groups.aminmax()).tolist()
        if least < 0:
            raise bad_argument(op, "group_inds", least, "at least 0")
        kernels(_direct.__name__, groups).number_rows(groups, most + 1, ranks)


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
