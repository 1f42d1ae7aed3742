"""The focal losses and their slopes in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks, power_of_two

_BLOCK = 1024
_LEAST = tl.constexpr(1.1754944e-38)


def focal_terms(
    scores: Tensor, target: Tensor, weight: Tensor | None, result: Tensor, gamma: float, alpha: float,
    softmax: bool, slopes: bool, record: Tensor | None,
) -> None:  # fmt: skip
    (rows, classes), by_row = scores.shape, softmax and not slopes
    columns = 1 if by_row else power_of_two(classes, most=16)
    _focal_terms.launch(
        blocks(rows, _BLOCK // columns) * (1 if by_row else blocks(classes, columns)),
        *(scores.contiguous(), target.contiguous(), None if weight is None else weight.contiguous()),
        *(result, record, rows, classes, gamma, alpha),
        SOFTMAX=softmax,
        SLOPES=slopes,
        ROWS=_BLOCK // columns,
        COLUMNS=columns,
    )


@Kernel
def _focal_terms(
    scores: tl.tensor, target: tl.tensor, weight: tl.tensor, result: tl.tensor, record: tl.tensor,
    rows: tl.int64, classes: tl.int64, gamma: tl.float32, alpha: tl.float32,
    SOFTMAX: tl.constexpr, SLOPES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = tl.float64 if scores.dtype.element_ty == tl.float64 else tl.float32
    strips = 1 if SOFTMAX and not SLOPES else tl.cdiv(classes, COLUMNS).to(tl.int32)
    strip = tl.program_id(0) % strips
    row = (tl.program_id(0) // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = strip * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cell, inside = row * classes + column, (row < rows) & (column < classes)
    label = tl.load(target + row, row < rows, -1)
    if record is not None:  # noqa: SIM102 (the first is settled as it compiles)
        if strip == 0:
            record_fault(record, (label < -1) | (label > classes - (1 if SOFTMAX else 0)), row, label)
    known = (label >= 0) & (label < classes)
    factor = tl.full([ROWS, 1], 1, real) if weight is None else tl.load(weight + label, known, 1.0).to(real)

    if SOFTMAX:
        right = tl.load(scores + row * classes + label, known, 1.0).to(real)
        miss, log = 1 - right, tl.log(tl.maximum(right, _LEAST))
        balance = tl.where(known, alpha * factor, 0.0) * tl.where(
            gamma == 0, 1.0, tl.exp(gamma * tl.log(miss))
        )
        if SLOPES:
            slope = balance * (gamma * right * log / tl.maximum(miss, _LEAST) - 1)
            away = (label == column).to(real) - tl.load(scores + cell, inside).to(real)
            tl.store(result + cell, away * slope, inside)
        else:
            tl.store(result + row, -balance * log, row < rows)
    else:
        logit = tl.load(scores + cell, inside).to(real)
        wrong = tl.where(label == column, -logit, logit)
        small = tl.exp(-tl.abs(wrong))
        rest, larger = _log1p(small), 1 / (1 + small)
        term, log_miss = tl.where(wrong < 0, 0.0, wrong) + rest, tl.minimum(wrong, 0.0) - rest
        balance = tl.where(label == column, -alpha if SLOPES else alpha, 1 - alpha) * factor
        if SLOPES:
            miss, hit = tl.where(wrong < 0, small, 1.0) * larger, tl.where(wrong < 0, 1.0, small) * larger
            term = miss + gamma * term * hit
        tl.store(result + cell, term * balance * tl.where(gamma == 0, 1.0, tl.exp(gamma * log_miss)), inside)


@triton.jit
def _log1p(small: tl.tensor) -> tl.tensor:
    """Scaling by what the sum lost to rounding keeps the precision of a tiny value."""
    total = 1 + small
    return tl.where(total == 1, small, tl.log(total) * (small / (total - 1)))
