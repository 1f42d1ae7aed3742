"""Segments on the CPU: reductions in Numba, and torch for what is elementwise."""

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.faults import record_fault
from surefoot._runtime.layout import arithmetic_dtype
from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._segments.raw import malformed

_NANOSECONDS_A_VALUE = 1.0


def reduce(
    kind: str, values: Tensor, indptr: Tensor, anchors: Tensor | None, result: Tensor, record: Tensor | None
) -> None:
    if record is not None:
        record_fault(record, malformed(indptr.numpy(), len(values)), indptr.numpy())
    if not result.numel():
        return
    real, bounds = arithmetic_dtype(values), _harmless(indptr, len(values))
    terms = values.detach().to(real) if anchors is None else _compared(kind, values, anchors, bounds)
    totals = result if result.dtype == real else torch.empty_like(result, dtype=real)
    sign = {"min": -1.0, "max": 1.0}.get(kind, 0.0)
    arguments = (terms.numpy(), bounds.numpy(), totals.numpy(), sign, kind == "mean")
    each = _NANOSECONDS_A_VALUE * (terms.numel() + totals.numel()) / len(totals)
    parallel_for(_reduce, len(totals), *arguments, nanoseconds_each=each)
    result.copy_(totals)


def spread(
    kind: str, totals: Tensor, indptr: Tensor, values: Tensor | None, anchors: Tensor | None, result: Tensor
) -> None:
    bounds = _harmless(indptr, len(result))
    if kind == "mean":
        totals = totals.to(arithmetic_dtype(totals)) / bounds.diff()[:, None]
    rows = _repeated(totals, bounds)
    if values is not None and anchors is not None:
        terms = _compared(kind, values, anchors, bounds)
        rows = terms.div_(rows) if kind == "exp" else rows.masked_fill_(terms == 0, 0)
    result.copy_(rows)


def _harmless(indptr: Tensor, rows: int) -> Tensor:
    bounds = np.maximum.accumulate(indptr.numpy().astype(np.int64).clip(0, rows))
    bounds[0], bounds[-1] = 0, rows
    return torch.from_numpy(bounds)


def _repeated(totals: Tensor, bounds: Tensor) -> Tensor:
    return totals.detach().index_select(0, torch.repeat_interleave(bounds.diff()))


def _compared(kind: str, values: Tensor, anchors: Tensor, bounds: Tensor) -> Tensor:
    real, repeated = arithmetic_dtype(values), _repeated(anchors, bounds)
    return (values == repeated).to(real) if kind == "ties" else (values.detach().to(real) - repeated).exp_()


@cpu_kernel
def _reduce(
    start: int, stop: int, terms: np.ndarray, bounds: np.ndarray, totals: np.ndarray, sign: float, mean: bool
) -> None:
    """A `sign` of 0 sums, 1 takes the maximum, and -1 the minimum."""
    channels = terms.shape[1]
    total = np.empty(channels, np.float64)
    for segment in range(start, stop):
        first, last = bounds[segment], bounds[segment + 1]
        for channel in range(channels):
            total[channel] = terms[first, channel] if first < last else 0.0
        for row in range(first + 1, last):
            if sign == 0:
                for channel in range(channels):
                    total[channel] += terms[row, channel]
            else:
                for channel in range(channels):
                    term = terms[row, channel]
                    wins = (sign * term > sign * total[channel]) | (term != term)
                    total[channel] = term if wins else total[channel]
        scale = 1 / (last - first) if mean and first < last else 1.0
        for channel in range(channels):
            totals[segment, channel] = total[channel] * scale
