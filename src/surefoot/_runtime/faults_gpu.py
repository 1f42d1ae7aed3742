"""Writing a fault record from a Triton kernel. `faults.py` has its layout."""

import triton
import triton.language as tl

from surefoot._runtime import faults

_PIECES = tl.constexpr(faults.PIECES)
_PIECE_BITS = tl.constexpr(faults.PIECE_BITS)
_PIECE_MASK = tl.constexpr(faults.PIECE_MASK)
_LAST_POSITION = tl.constexpr(faults.LAST_POSITION)


@triton.jit
def record_fault(record: tl.tensor, bad: tl.tensor, positions: tl.tensor, values: tl.tensor) -> None:
    """Note the first of the integer `values` where `bad` holds. Clean blocks touch no memory."""
    total = tl.sum(bad.to(tl.int32))
    if total > 0:
        first = tl.min(tl.where(bad, positions.to(tl.int64), _LAST_POSITION))
        value = tl.sum(tl.where(bad & (positions == first), values.to(tl.int64), 0))
        piece = tl.arange(0, _PIECES)
        bits = (value >> (piece * _PIECE_BITS).to(tl.int64)) & _PIECE_MASK
        tl.atomic_max(record + piece, ((-first + _LAST_POSITION) << _PIECE_BITS) | bits, sem="relaxed")
        tl.atomic_add(record + _PIECES, total.to(tl.int64), sem="relaxed")
