"""IoU matrices and aligned IoU in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.compiling import compiled_together
from surefoot._runtime.launch import UnfusedKernel, blocks, power_of_two
from surefoot.ops._boxes.gpu_overlap import overlap
from surefoot.ops._boxes.gpu_table import (
    BLOCK,
    box_fields,
    checked_box,
    extents,
    extents_meet,
    joint_extents,
    load_boxes,
    make_table,
    pop_first,
    widen,
)

_PROGRAMS_WANTED = 16384
_MOST_ROWS = 128
_REGISTERS = 168
# Up to so many tiles, a launch costs more than working out each box's fields again in every tile.
_MOST_SMALL_TILES, _SMALL_ROWS = 4096, 8


def pairwise_overlap(a: Tensor, b: Tensor, over_first: bool, result: Tensor, record: Tensor) -> None:
    m, n = result.shape
    if 0 < (tiles := blocks(m, _SMALL_ROWS) * blocks(n, 32)) <= _MOST_SMALL_TILES:
        _small_pairwise.launch(
            tiles, a.contiguous(), b.contiguous(), result, record, m, n,
            WIDTH=a.shape[1], OVER_FIRST=over_first, ROWS=_SMALL_ROWS, warps=1,
        )  # fmt: skip
    else:
        _through_table(a, b, over_first, result, record)


@compiled_together
def _through_table(a: Tensor, b: Tensor, over_first: bool, result: Tensor, record: Tensor) -> None:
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


@compiled_together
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


@triton.jit
def _fields_of(
    boxes: tl.tensor, row: tl.tensor, count: tl.tensor, record: tl.tensor, skipped: tl.tensor,
    reports: tl.tensor, real: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    given: tl.tuple = ()
    for column in tl.static_range(WIDTH):
        given += (widen(tl.load(boxes + row * WIDTH + column, row < count, 0.0)),)
    return box_fields(checked_box(given, record, skipped + row, reports, WIDTH), real, WIDTH)


@UnfusedKernel
def _small_pairwise(
    a: tl.tensor, b: tl.tensor, result: tl.tensor, record: tl.tensor, m: tl.int32, n: tl.int32,
    WIDTH: tl.constexpr, OVER_FIRST: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """With no table. A warp's lanes hold 32 boxes of b, and hand each other `ROWS` boxes of a in turn."""
    real: tl.constexpr = result.dtype.element_ty
    tiles, lane = tl.cdiv(n, 32), tl.arange(0, 32)
    first, left = tl.program_id(0) // tiles * ROWS, tl.program_id(0) % tiles * 32
    stop = tl.minimum(first + ROWS, m)
    each_a = _fields_of(a, first + lane, stop, record, 0, left == 0, real, WIDTH)
    each_b = _fields_of(b, left + lane, n, record, m, first == 0, real, WIDTH)
    row = 0
    while first + row < stop:
        box: tl.tuple = ()
        for field in tl.static_range(14 if WIDTH == 7 else 12):
            box += (tl.gather(each_a[field], tl.full([32], row, tl.int32), 0),)
        values = overlap(box, each_b, WIDTH == 7, OVER_FIRST)
        tl.store(result + ((first + row) * n + left + lane), values, left + lane < n)
        row += 1


@UnfusedKernel
def _aligned(
    table: tl.tensor, result: tl.tensor, length: tl.int64, start_b: tl.int64, count: tl.int64,
    CUBOIDS: tl.constexpr, OVER_FIRST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a, b = load_boxes(table + row, length, CUBOIDS), load_boxes(table + start_b + row, length, CUBOIDS)
    tl.store(result + row, overlap(a, b, CUBOIDS, OVER_FIRST), row < count)
