"""Reached cells and dense tensors on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.faults import record_fault
from surefoot._runtime.pool import cpu_kernel
from surefoot.ops._coords.cpu import slot_of


class Claims(NamedTuple):
    cells: Tensor

    def count(self) -> int:  # type: ignore[override]
        return len(self.cells)


def _inside(coords: Tensor, real: Tensor | None, grid: Sequence[int], record: Tensor | None) -> np.ndarray:
    """The numbers of the real rows that lie in the grid."""
    given = coords[:real].numpy()
    bad = (given < 0) | (given >= np.array(grid))
    if record is not None and bad.any():
        record_fault(record, bad & (bad.cumsum(1) == 1), given)
    return np.flatnonzero(~bad.any(1))


def claim_cells(
    coords: Tensor, real: Tensor | None, grids: list[int], window: list[int], most: int, record: Tensor
) -> Claims:
    given = coords.numpy()[_inside(coords, real, grids[:4], record)]
    table, cells = np.full(2 * most + 1, -1, np.int32), np.empty((most, 4), np.int32)
    words = cells.reshape(-1).view(np.int64)
    count = _claim(given, np.array(grids[5:]), np.array(window).reshape(4, 3), table, words)
    return Claims(torch.from_numpy(cells[:count]))


def write_cells(claims: Claims, cells: Tensor, real: Tensor | None, record: Tensor | None) -> None:
    count = min(claims.count(), len(cells))
    cells[:count] = claims.cells[:count]
    if real is not None:
        real.fill_(count)
    if record is not None:
        record_fault(record, np.array([claims.count() > count]), np.array([claims.count()]))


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
def _claim(
    coords: np.ndarray, sides: np.ndarray, window: np.ndarray, table: np.ndarray, words: np.ndarray
) -> int:
    size, stride, padding, dilation = window[0], window[1], window[2], window[3]
    reached, lengths, count = np.empty((3, size.max()), np.int64), np.zeros(3, np.int64), 0
    for row in range(len(coords)):
        for axis in range(3):
            lengths[axis] = 0
            for offset in range(size[axis]):
                cell, rest = divmod(
                    coords[row, 1 + axis] + padding[axis] - offset * dilation[axis], stride[axis]
                )
                if rest == 0 and 0 <= cell < sides[axis]:
                    reached[axis, lengths[axis]] = cell
                    lengths[axis] += 1
        for x in range(lengths[0]):
            for y in range(lengths[1]):
                for z in range(lengths[2]):
                    low, high = reached[0, x] << 32 | coords[row, 0], reached[2, z] << 32 | reached[1, y]
                    slot = slot_of(table, words, low, high)
                    if table[slot] < 0:
                        table[slot], words[2 * count], words[2 * count + 1] = count, low, high
                        count += 1
    return count
