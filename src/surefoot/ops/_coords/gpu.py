"""The table of coordinates in Triton. Which slot a row gets depends on timing, but no answer does."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks, on_rocm

_INSERTED, _FOUND, _WARPS = 32, 64, 1  # One warp needs no barrier to agree that it is done.
_ODD = tl.constexpr(0x2545F4914F6CDD1D)


def insert(table: Tensor, coords: Tensor, real: Tensor | None, record: Tensor | None) -> None:
    count = coords.shape[0]
    block = 64 if on_rocm() else _INSERTED  # A row for each thread of the warp, so that none swaps twice.
    _insert.launch(
        blocks(count, block), table, coords, real, record, table.shape[0], count, BLOCK=block, warps=_WARPS
    )


def find(table: Tensor, coords: Tensor, queries: Tensor, real: Tensor | None, rows: Tensor) -> None:
    count = rows.shape[0]
    programs = blocks(count, _FOUND)
    _find.launch(
        programs, table, coords, queries, real, rows, table.shape[0], count, BLOCK=_FOUND, warps=_WARPS
    )


@triton.jit
def real_rows(real: tl.tensor, count: tl.tensor) -> tl.tensor:
    """How many of `count` rows are not padding."""
    return count if real is None else tl.minimum(tl.load(real), count)


@triton.jit
def first_slot(low: tl.tensor, high: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Each shift brings high bits down, so that lattices of any stride scatter."""
    mixed = low * _ODD
    mixed = ((mixed ^ (mixed >> 32)) + high) * _ODD
    mixed = (mixed ^ (mixed >> 32)) * _ODD
    return (((mixed >> 33) & 0x7FFFFFFF) * slots) >> 31


@triton.jit
def _words(coords: tl.tensor, row: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    key = coords.to(tl.pointer_type(tl.int64)) + 2 * row.to(tl.int64)
    return tl.load(key, wanted, 0), tl.load(key + 1, wanted, 0)


@triton.jit
def _holds(
    coords: tl.tensor, row: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    own_low, own_high = _words(coords, row, wanted)
    return wanted & (own_low == low) & (own_high == high)


@triton.jit
def rows_of(
    table: tl.tensor, coords: tl.tensor, slots: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The int32 row of each wanted key, or -1."""
    slot = first_slot(low, high, slots)
    row = tl.load(table + slot, wanted, -1)
    wrong = (row >= 0) & ~_holds(coords, row, low, high, row >= 0)
    while tl.max(wrong.to(tl.int32)) > 0:
        slot = tl.where(slot + 1 < slots, slot + 1, 0)
        row = tl.where(wrong, tl.load(table + slot, wrong, -1), row)
        wrong &= row >= 0
        wrong &= ~_holds(coords, row, low, high, wrong)
    return row


@Kernel
def _insert(
    table: tl.tensor, coords: tl.tensor, real: tl.tensor, record: tl.tensor,
    slots: tl.int64, count: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    waiting, row = place < real_rows(real, count), place.to(tl.int32)
    low, high = _words(coords, place, waiting)
    slot, twin = first_slot(low, high, slots), tl.full([BLOCK], -1, tl.int32)
    while tl.max(waiting.to(tl.int32)) > 0:
        # The swap takes no mask, so finished lanes ask for a value that no slot holds.
        owner = tl.atomic_cas(table + slot, tl.where(waiting, -1, -2), row, sem="relaxed")
        waiting &= owner >= 0
        same = _holds(coords, owner, low, high, waiting)
        twin = tl.where(same, tl.atomic_min(table + slot, row, same, sem="relaxed"), twin)
        waiting &= ~same
        slot = tl.where(slot + 1 < slots, slot + 1, 0)
    if record is not None:
        record_fault(record, twin >= 0, tl.maximum(row, twin), tl.minimum(row, twin))


@Kernel
def _find(
    table: tl.tensor, coords: tl.tensor, queries: tl.tensor, real: tl.tensor, rows: tl.tensor,
    slots: tl.int64, count: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    query = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    given = query < real_rows(real, count)
    low, high = _words(queries, query, given)
    tl.store(rows + query, rows_of(table, coords, slots, low, high, given).to(tl.int64), query < count)
