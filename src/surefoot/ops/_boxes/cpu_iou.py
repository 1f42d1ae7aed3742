"""IoU matrices and aligned IoU in Numba."""

import numpy as np
from torch import Tensor

from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._boxes.cpu_overlap import extents_meet, make_table, overlap

_COLUMNS = 512


def pairwise_overlap(a: Tensor, b: Tensor, over_first: bool, result: Tensor, record: Tensor) -> None:
    tables = np.split(make_table(record, a, b), [len(a)])
    runs = len(a) * -(-len(b) // _COLUMNS)
    parallel_for(
        _pairwise, runs, *tables, over_first, result.numpy(), nanoseconds_each=5 * min(len(b), _COLUMNS)
    )


def aligned_overlap(a: Tensor, b: Tensor, over_first: bool, result: Tensor, record: Tensor) -> None:
    tables = np.split(make_table(record, a, b), [len(a)])
    parallel_for(_aligned, len(a), *tables, over_first, result.numpy(), nanoseconds_each=30)


@cpu_kernel
def _pairwise(
    start: int, stop: int, a: np.ndarray, b: np.ndarray, over_first: bool, result: np.ndarray
) -> None:
    """Runs of one row go down a before they move along b, whose boxes then stay in the cache."""
    near = np.empty(_COLUMNS, np.uint64)
    for run in range(start, stop):
        tile, i = divmod(run, len(a))
        count = 0
        for j in range(tile * _COLUMNS, min((tile + 1) * _COLUMNS, len(b))):
            # Listing the near boxes first takes no branch that could be mispredicted.
            result[i, np.uint64(j)], near[np.uint64(count)] = 0, j
            count += extents_meet(a, np.uint64(i), b, np.uint64(j))
        for slot in range(count):
            result[i, near[slot]] = overlap(a, np.uint64(i), b, near[slot], over_first)


@cpu_kernel
def _aligned(
    start: int, stop: int, a: np.ndarray, b: np.ndarray, over_first: bool, result: np.ndarray
) -> None:
    for row in range(start, stop):
        result[row] = overlap(a, row, b, row, over_first)
