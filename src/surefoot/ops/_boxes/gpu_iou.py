"""IoU matrices and aligned IoU in Triton."""

import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import UnfusedKernel, blocks
from surefoot.ops._boxes.gpu_overlap import overlap
from surefoot.ops._boxes.gpu_table import BLOCK, extents, extents_meet, joint_extents, load_boxes, make_table

_PROGRAMS_WANTED = 16384
_MOST_ROWS = 64
_WARPS, _REGISTERS = 1, 128


def pairwise_overlap(a: Tensor, b: Tensor, over_first: bool, result: Tensor, record: Tensor) -> None:
    table, length, start_b = make_table(a, b, result.dtype, record)
    m, n = result.shape
    tiles = blocks(n, BLOCK)
    rows = min(max(m * tiles // _PROGRAMS_WANTED, 1), _MOST_ROWS)
    _pairwise.launch(
        blocks(m, rows) * tiles,
        *(table, result, length, start_b, m, n, rows),
        CUBOIDS=a.shape[1] == 7,
        OVER_FIRST=over_first,
        BLOCK=BLOCK,
        warps=_WARPS,
        registers=_REGISTERS,
    )


def aligned_overlap(a: Tensor, b: Tensor, over_first: bool, result: Tensor, record: Tensor) -> None:
    table, length, start_b = make_table(a, b, result.dtype, record)
    constants = {"CUBOIDS": a.shape[1] == 7, "OVER_FIRST": over_first, "BLOCK": BLOCK}
    _aligned.launch(start_b // BLOCK, table, result, length, start_b, len(a), **constants)


@UnfusedKernel
def _pairwise(
    table: tl.tensor, result: tl.tensor, length: tl.int64, start_b: tl.int64, m: tl.int64, n: tl.int64,
    rows: tl.int64, CUBOIDS: tl.constexpr, OVER_FIRST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a block of b in registers and walks down a, writing zeros where a box misses."""
    tiles = (n + BLOCK - 1) // BLOCK
    column = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    b = load_boxes(table + start_b + column, length, CUBOIDS)
    around_b = joint_extents(extents(b), 0)
    row = tl.program_id(0) // tiles * rows
    stop = tl.minimum(row + rows, m)
    while row < stop:
        values = tl.zeros([BLOCK], result.dtype.element_ty)
        if extents_meet(extents(load_boxes(table + row, length, CUBOIDS)), around_b):
            values = overlap(load_boxes(table + row, length, CUBOIDS), b, CUBOIDS, OVER_FIRST)
        tl.store(result + row * n + column, values, column < n, cache_modifier=".cs")
        row += 1


@UnfusedKernel
def _aligned(
    table: tl.tensor, result: tl.tensor, length: tl.int64, start_b: tl.int64, count: tl.int64,
    CUBOIDS: tl.constexpr, OVER_FIRST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a, b = load_boxes(table + row, length, CUBOIDS), load_boxes(table + start_b + row, length, CUBOIDS)
    tl.store(result + row, overlap(a, b, CUBOIDS, OVER_FIRST), row < count)
