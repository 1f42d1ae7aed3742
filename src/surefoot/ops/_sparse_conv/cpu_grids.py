"""Reached cells and dense tensors on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.faults import record_fault
from surefoot._runtime.pool import cpu_kernel
from surefoot.ops._coords.cpu import slot_of


def _inside(coords: Tensor, real: Tensor | None, grid: Sequence[int], record: Tensor | None) -> np.ndarray:
    """The numbers of the real rows that lie in the grid."""
    given = coords[:real].numpy()
    bad = (given < 0) | (given >= np.array(grid))
    if record is not None and bad.any():
        record_fault(record, bad & (bad.cumsum(1) == 1), given)
    return np.flatnonzero(~bad.any(1))


def claim_cells(
    coords: Tensor, real: Tensor | None, grids: list[int], window: list[int], most: int,
    cells: Tensor, kept: Tensor, record: Tensor,
) -> None:  # fmt: skip
    given = coords.numpy()[_inside(coords, real, grids[:4], record)]
    table, found = np.full(2 * most + 1, -1, np.int32), np.empty((most, 4), np.int32)
    count = _claim(
        given, np.array(grids[5:]), np.array(window).reshape(4, 3), table, found.reshape(-1).view(np.int64)
    )
    kept.fill_(room := min(count, len(cells)))
    cells.zero_().numpy()[:room] = found[:room]
    if count > room and not record.any():
        record_fault(record, np.array([True]), np.array([count]), 4 * len(coords))


def copy_dense(
    features: Tensor, coords: Tensor, real: Tensor | None, dense: Tensor, back: bool, record: Tensor | None
) -> None:
    cells = dense.detach().movedim(1, 4)
    rows = torch.from_numpy(_inside(coords, real, cells.shape[:4], record))
    places = coords[rows].unbind(1)
    if back:
        features.zero_()[rows] = cells[places]
    else:
        cells[places] = features.detach()[rows]


@cpu_kernel
def axis_buffers(window: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    longest = window[0].max()
    return np.empty((3, longest), np.int64), np.empty((3, longest), np.int64), np.empty(3, np.int64)


@cpu_kernel
def reach(
    coord: np.ndarray, window: np.ndarray, cells: np.ndarray, offsets: np.ndarray, lengths: np.ndarray
) -> None:
    """List along each axis the int32 coarse cells whose window holds this fine one, by rising offset."""
    for axis in range(3):
        length, stride = 0, window[1, axis]
        for offset in range(window[0, axis]):
            moved = coord[1 + axis] + window[2, axis] - offset * window[3, axis]
            cell = moved if stride == 1 else moved // stride
            if cell * stride == moved and -(2**31) <= cell < 2**31:
                cells[axis, length], offsets[axis, length] = cell, offset
                length += 1
        lengths[axis] = length


@cpu_kernel
def _claim(
    coords: np.ndarray, sides: np.ndarray, window: np.ndarray, table: np.ndarray, words: np.ndarray
) -> int:
    (cells, offsets, lengths), count = axis_buffers(window), 0
    for row in range(len(coords)):
        reach(coords[row], window, cells, offsets, lengths)
        for x in cells[0, : lengths[0]]:
            for y in cells[1, : lengths[1]]:
                for z in cells[2, : lengths[2]]:
                    if 0 <= x < sides[0] and 0 <= y < sides[1] and 0 <= z < sides[2]:
                        low, high = x << 32 | coords[row, 0], z << 32 | y
                        slot = slot_of(table, words, low, high)
                        if table[slot] < 0:
                            table[slot], words[2 * count], words[2 * count + 1] = count, low, high
                            count += 1
    return count
