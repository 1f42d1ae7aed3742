"""The two passes that every segment operator is made of: rows to segments, and segments to rows.

Besides the four reductions there are two *kinds* that compare each row with its segment's row of `anchors`:
"ties" counts the equal ones, and "exp" sums `exp(value - anchor)`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError


def _empty_reduction(values: Tensor, indptr: Tensor, _anchors: Any, _kind: str, dtype: Any, _: Any) -> Tensor:
    return values.new_empty((indptr.shape[0] - 1, values.shape[1]), dtype=dtype)


@operator(fake=_empty_reduction, reads_values=True)
def reduce_segments(
    values: Tensor, indptr: Tensor, anchors: Tensor | None, kind: str, dtype: torch.dtype, source: str | None
) -> Tensor:
    """A malformed `indptr` is always harmless. It is reported as `source`'s, if there is one."""
    result = _empty_reduction(values, indptr, anchors, kind, dtype, source)
    reduce = kernels(__package__, values).reduce
    arguments = (kind, values.contiguous(), indptr.contiguous(), anchors, result)
    if source is None:
        reduce(*arguments, None)
    else:
        run_checked(reduce, values.device, partial(_explain, source, len(values), len(result)), *arguments)
    return result


def _empty_rows(totals: Tensor, _indptr: Tensor, values: Any, _anchors: Any, _kind: str, rows: int) -> Tensor:
    return (totals if values is None else values).new_empty((rows, totals.shape[1]))


@operator(fake=_empty_rows)
def spread_segments(
    totals: Tensor, indptr: Tensor, values: Tensor | None, anchors: Tensor | None, kind: str, rows: int
) -> Tensor:
    """For each row, from its segment's `total`:

    "sum" gives it; "mean" divides it by the length; "ties" gives it where the value equals the anchor, and
    0 elsewhere; "exp" gives `exp(value - anchor) / total`.
    """
    result = _empty_rows(totals, indptr, values, anchors, kind, rows)
    if result.numel():
        values = None if values is None else values.contiguous()
        spread = kernels(__package__, totals).spread
        spread(kind, totals.contiguous(), indptr.contiguous(), values, anchors, result)
    return result


def malformed(indptr: Any, rows: int) -> Any:
    """Which entries of an array or a tensor break its rise from 0 to `rows`."""
    bad = indptr > rows
    bad[1:] |= indptr[1:] < indptr[:-1]
    bad[0] |= indptr[0] != 0
    bad[-1] |= indptr[-1] != rows
    return bad


def _explain(source: str, rows: int, segments: int, fault: Fault) -> InputError:
    if fault.position == 0:
        allowed = "0"
    elif fault.position == segments:
        allowed = f"{rows}, the number of rows"
    else:
        allowed = f"at least indptr[{fault.position - 1}] and at most {rows}, the number of rows"
    return InputError(
        f"indptr[{fault.position}] is {fault.value}, but must be {allowed}",
        source=source,
        argument="indptr",
        value=fault.value,
        position=(fault.position,),
        allowed=allowed,
        hint="Make it from the segments' lengths: F.pad(lengths.cumsum(0), (1, 0)).",
    )
