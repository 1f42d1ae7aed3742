"""IoU matrices and aligned IoU in Triton."""

import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import UnfusedKernel, blocks, power_of_two
from surefoot.ops._boxes.gpu_overlap import overlap
from surefoot.ops._boxes.gpu_table import (
    BLOCK,
    extents,
    extents_meet,
    joint_extents,
    load_boxes,
    make_table,
    pop_first,
)

_PROGRAMS_WANTED = 16384
_MOST_ROWS = 128
_REGISTERS = 168


def pairwise_overlap(a: Tensor, b: Tensor, over_first: bool, result: Tensor, record: Tensor) -> None:
    table, length, start_b = make_table(a, b, result.dtype, record)
    m, n = result.shape
    tiles = blocks(n, BLOCK)
    rows = power_of_two(m * tiles // _PROGRAMS_WANTED, most=_MOST_ROWS)
    _pairwise.launch(
        blocks(m, rows) * tiles,
        *(table, result, length, start_b, m, n, rows),
        CUBOIDS=a.shape[1] == 7,
        OVER_FIRST=over_first,
        BLOCK=BLOCK,
        warps=1,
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
    """A warp keeps a block of b in registers, and goes down a 32 rows at a time.

    It writes zeros, notes in a bit mask which rows each box of b comes near, and computes only those.
    """
    tiles = (n + BLOCK - 1) // BLOCK
    column = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    b = load_boxes(table + start_b + column, length, CUBOIDS)
    each_b = extents(b)
    around_b = joint_extents(each_b, 0)
    lane = tl.arange(0, 32)
    first = tl.program_id(0) // tiles * rows
    stop = tl.minimum(first + rows, m)
    while first < stop:
        count = tl.minimum(stop - first, 32).to(tl.int32)
        boxes, cells = table + first, result + first * n + column
        reaching = (lane < count) & extents_meet(
            extents(load_boxes(boxes + tl.minimum(lane, count - 1), length, CUBOIDS)), around_b
        )
        row = 0
        while row < count:
            tl.store(cells + row * n, 0.0, column < n)
            row += 1
        tl.debug_barrier()

        near, near_count = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        row, unseen = pop_first(reaching)
        while row < 32:
            meets = extents_meet(extents(load_boxes(boxes + row, length, CUBOIDS)), each_b).to(tl.int32)
            near, near_count = near | (meets << row), near_count + meets
            row, unseen = pop_first(unseen)

        rounds = tl.max(near_count)
        if 4 * rounds > 3 * tl.sum(reaching.to(tl.int32)):  # Whole rows cost less for each pair.
            row, unseen = pop_first(reaching)
            while row < 32:
                values = overlap(load_boxes(boxes + row, length, CUBOIDS), b, CUBOIDS, OVER_FIRST)
                tl.store(cells + row * n, values, column < n)
                row, unseen = pop_first(unseen)
        else:
            while rounds > 0:
                lowest = near & -near
                own_row = tl.maximum(
                    ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127, 0
                )
                values = overlap(load_boxes(boxes + own_row, length, CUBOIDS), b, CUBOIDS, OVER_FIRST)
                tl.store(cells + own_row * n, values, (column < n) & (near != 0))
                near ^= lowest
                rounds -= 1
        first += 32


@UnfusedKernel
def _aligned(
    table: tl.tensor, result: tl.tensor, length: tl.int64, start_b: tl.int64, count: tl.int64,
    CUBOIDS: tl.constexpr, OVER_FIRST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a, b = load_boxes(table + row, length, CUBOIDS), load_boxes(table + start_b + row, length, CUBOIDS)
    tl.store(result + row, overlap(a, b, CUBOIDS, OVER_FIRST), row < count)
