"""The table of coordinates in Numba."""

import numpy as np
from torch import Tensor

from surefoot._runtime.faults import record_fault
from surefoot._runtime.pool import cpu_kernel, parallel_for

_NANOSECONDS_A_QUERY = 15
_ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


def words_of(coords: Tensor) -> np.ndarray:
    return coords.numpy().reshape(-1).view(np.int64)


def insert(table: Tensor, coords: Tensor, real: Tensor | None, record: Tensor | None) -> None:
    earlier = _insert(table.numpy(), words_of(coords[:real]))
    if record is not None:
        record_fault(record, earlier >= 0, earlier)


def find(table: Tensor, coords: Tensor, queries: Tensor, real: Tensor | None, rows: Tensor) -> None:
    arrays = table.numpy(), words_of(coords), words_of(queries), rows.fill_(-1).numpy()
    parallel_for(_find, len(rows[:real]), *arrays, nanoseconds_each=_NANOSECONDS_A_QUERY)


@cpu_kernel
def slot_of(table: np.ndarray, words: np.ndarray, low: int, high: int) -> int:
    """The slot that holds this key, or the empty one where it would go."""
    mixed = np.uint64(low) * _ODD
    mixed = ((mixed ^ mixed >> _HALF) + np.uint64(high)) * _ODD
    mixed = (mixed ^ mixed >> _HALF) * _ODD
    slot = int(np.int64((mixed >> _HALF) * np.uint64(len(table)) >> _HALF))
    while table[slot] >= 0:
        if words[2 * table[slot]] == low and words[2 * table[slot] + 1] == high:
            break
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@cpu_kernel
def _insert(table: np.ndarray, words: np.ndarray) -> np.ndarray:
    earlier = np.empty(len(words) // 2, np.int32)
    for row in range(len(earlier)):
        slot = slot_of(table, words, words[2 * row], words[2 * row + 1])
        earlier[row] = table[slot]
        if table[slot] < 0:
            table[slot] = row
    return earlier


@cpu_kernel
def _find(
    start: int, stop: int, table: np.ndarray, words: np.ndarray, queries: np.ndarray, rows: np.ndarray
) -> None:
    for query in range(start, stop):
        rows[query] = table[slot_of(table, words, queries[2 * query], queries[2 * query + 1])]
