"""Rows that share a number or a cell."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, INTEGERS, bad_argument, check_devices, check_tensor
from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError
from surefoot.ops import _direct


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


def sum_runs(
    op: str, values: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, grid: Sequence[int]
) -> Tensor:
    """`(B, D, H, W, C)` zeros, but for the sum of each run of `(N, C)` values, in its first row's cell.

    The columns of `cells` are h, w, d and the batch. No two runs share a cell.
    """
    check_tensor(op, "x", values, ("N", "C"), FLOATS)
    sums = values.new_zeros(*grid, values.shape[1])
    _move_runs(op, values.contiguous(), cells, lengths, starts, sums, False)
    return sums


def repeat_over_runs(op: str, sums: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor) -> Tensor:
    """The gradient of `sum_runs`."""
    check_tensor(op, "out_grad", sums, ("B", "D", "H", "W", "C"), FLOATS)
    values = sums.new_zeros(cells.shape[0], sums.shape[4])
    _move_runs(op, values, cells, lengths, starts, sums.contiguous(), True)
    return values


def _move_runs(
    op: str, values: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, sums: Tensor, backward: bool
) -> None:
    check_tensor(op, "geom_feats", cells, (values.shape[0], 4), INTEGERS)
    check_tensor(op, "interval_starts", starts, ("R",), INTEGERS)
    check_tensor(op, "interval_lengths", lengths, starts.shape, INTEGERS)
    check_devices(op, x=values, geom_feats=cells, interval_lengths=lengths, interval_starts=starts)
    runs = (each.contiguous() for each in (cells, lengths, starts))
    kernel, explain = kernels(_direct.__name__, values).move_runs, partial(_explain, op, sums.shape[:4])
    run_checked(kernel, values.device, explain, values, *runs, sums, backward)


def _explain(op: str, grid: torch.Size, fault: Fault) -> InputError:
    problem = (
        f"the run that starts at row {fault.value} lies outside the grid {tuple(grid)}, or past the rows"
    )
    return InputError(problem, source=op, value=fault.value, hint="Drop the points outside the grid first.")
