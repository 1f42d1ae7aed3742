"""Reductions of rows by torch_scatter's rules, for its stand-in, which checks the shapes.

Unlike `segment_reduce` they take integers too, one row wins a tie, and the results may be changed in place.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from surefoot._runtime.arguments import bad_argument, check_devices
from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError


def sum_runs(values: Tensor, indptr: Tensor, mean: bool) -> Tensor:
    """`(S, C)` sums or means of `values[indptr[i] : indptr[i + 1]]`. Rows may lie before and after the runs.

    Nothing waits for a GPU, so there a run that leaves the rows gives NaN. On the CPU it is an error.
    """
    if not (values.is_cuda and indptr.is_cuda):  # The launcher compares GPUs.
        check_devices("segment_csr", src=values, indptr=indptr)
    if values.requires_grad:
        return _Sum.apply(values, indptr, mean)
    return _sum_runs(values, indptr, mean)


def extremes_of_runs(values: Tensor, indptr: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """As `sum_runs`, each run's extreme and the first row that has it; or 0 and `len(values)` for none."""
    if not (values.is_cuda and indptr.is_cuda):
        check_devices("segment_csr", src=values, indptr=indptr)
    if values.requires_grad:
        return _Extremes.apply(values, indptr, None, largest)
    return _extremes_of_runs(values, indptr, largest)


def extremes_of_groups(values: Tensor, index: Tensor, groups: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The same for the rows that `index` sends to each of `groups` groups."""
    check_devices("scatter", src=values, index=index)
    if values.requires_grad:
        return _Extremes.apply(values, index, groups, largest)
    return _extremes_of_groups(values, index, groups, largest)


def _empty_sums(values: Tensor, indptr: Tensor, _mean: bool) -> Tensor:
    return values.new_empty((indptr.shape[0] - 1, values.shape[1]))


def _empty_extremes(values: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    result = values.new_empty((groups, values.shape[1]))
    return result, torch.empty_like(result, dtype=torch.int64)


@operator(fake=_empty_sums)
def _sum_runs(values: Tensor, indptr: Tensor, mean: bool) -> Tensor:
    result, kind = _empty_sums(values, indptr, mean), "mean" if mean else "sum"
    kernels(__name__, values).reduce_runs(kind, values.contiguous(), indptr.contiguous(), result, None)
    return result


@operator(fake=lambda sums, _indptr, _winners, rows, _mean: sums.new_empty((rows, sums.shape[1])))
def _spread_runs(sums: Tensor, indptr: Tensor, winners: Tensor | None, rows: int, mean: bool) -> Tensor:
    result = sums.new_empty((rows, sums.shape[1]))
    if not sums.numel():
        return result.zero_()
    kernels(__name__, sums).spread_runs(sums.contiguous(), indptr.contiguous(), winners, result, mean)
    return result


@operator(fake=lambda values, indptr, _largest: _empty_extremes(values, indptr.shape[0] - 1))
def _extremes_of_runs(values: Tensor, indptr: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    results, kind = _empty_extremes(values, indptr.shape[0] - 1), "max" if largest else "min"
    kernels(__name__, values).reduce_runs(kind, values.contiguous(), indptr.contiguous(), *results)
    return results


@operator(fake=lambda values, _index, groups, _largest: _empty_extremes(values, groups), reads_values=True)
def _extremes_of_groups(values: Tensor, index: Tensor, groups: int, largest: bool) -> tuple[Tensor, Tensor]:
    results, find = _empty_extremes(values, groups), kernels(__name__, values).extremes_of_groups
    given = values.contiguous(), index.contiguous()
    run_checked(find, values.device, partial(_explain, groups), largest, *given, *results)
    return results


def _explain(groups: int, fault: Fault) -> InputError:
    return bad_argument("scatter", f"index[{fault.position}]", fault.value, f"from 0 to {groups - 1}")


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, indptr: Tensor, mean: bool) -> Tensor:
        ctx.save_for_backward(indptr)
        ctx.settings = values.shape[0], mean
        return _sum_runs(values, indptr, mean)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _spread_runs(gradient, *ctx.saved_tensors, None, *ctx.settings), None, None


class _Extremes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor, groups: int | None, largest: bool) -> Any:
        if groups is None:
            result, winners = _extremes_of_runs(values, index, largest)
        else:
            result, winners = _extremes_of_groups(values, index, groups, largest)
        ctx.save_for_backward(winners, index if groups is None else None)
        ctx.set_materialize_grads(False)
        ctx.rows = values.shape[0]
        return result, winners

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        winners, indptr = ctx.saved_tensors
        if gradient is not None and indptr is not None:
            gradient = _spread_runs(gradient, indptr, winners, ctx.rows, False)
        elif gradient is not None:  # Empty groups land in a spare row.
            gradient = gradient.new_zeros((ctx.rows + 1, gradient.shape[1])).scatter_(0, winners, gradient)[
                :-1
            ]
        return gradient, None, None, None
