"""Greedy NMS in Triton, with no mask and no pass on the host.

A box is kept exactly when every better box that overlaps it too much is removed. One warp decides each box:
it finds those rivals through a two-level tree of extents, and waits for any that are still undecided. Warps
take their boxes best first, so a rival's warp is always running or done, and none waits for ever.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.compiling import compiled_together, release_launches
from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, UnfusedKernel, blocks, on_rocm
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._boxes.gpu_order import best_first, both_orders, kept_rows, list_best
from surefoot.ops._boxes.gpu_overlap import overlap
from surefoot.ops._boxes.gpu_table import (
    extents,
    extents_meet,
    joint_extents,
    load_boxes,
    make_table,
    pop_first,
    widen,
)

_UNDECIDED, _KEPT, _REMOVED = map(tl.constexpr, range(3))
_NO_RANK = tl.constexpr(2**31 - 1)
_LEAST_TO_SORT_BY_PLACE = 8192
# With a cap on the kept boxes, ranks are decided in stages that double in size, between these.
_LEAST_A_STAGE, _MOST_A_STAGE = 2**14, 2**17
_ROUNDS_TO_ONE = 1 - 2**-25  # In float32. No IoU is above that.


@compiled_together
def suppress(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float, most: int, record: Tensor
) -> Tensor:
    rows = kept_rows(*_verdicts(boxes, scores, groups, threshold, most, record))
    return rows if most == boxes.shape[0] else rows[:most]


@compiled_together
def survivors(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float, record: Tensor
) -> Tensor:
    order, kept = _verdicts(boxes, scores, groups, threshold, boxes.shape[0], record)
    release_launches()
    return torch.empty_like(kept).scatter_(0, order, kept)


@compiled_together
def best_survivors(
    boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, threshold: float, rows: Tensor,
    real: Tensor, record: Tensor,
) -> None:  # fmt: skip
    """Fill `(B, K)` `rows` and `real`. `boxes` are flat, and the other inputs `(B, N)`."""
    batch, count = scores.shape
    given = boxes, scores, groups
    boxes, scores = boxes.new_empty(boxes.shape), scores.new_empty(batch, count)
    groups = rows.new_empty(batch, count)
    _set_apart.launch(
        blocks(len(boxes), 256),
        *(*given, valid, boxes, scores, groups, *given[2].stride(), batch, count),
        WIDTH=boxes.shape[1],
        BLOCK=256,
    )
    orders = both_orders(boxes.view(batch, count, -1), scores, groups, valid)
    list_best(*_judge(boxes, scores, groups, orders, threshold, len(boxes), record), valid, rows, real)


def _verdicts(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float, most: int, record: Tensor
) -> tuple[Tensor, Tensor]:
    boxes = boxes.contiguous()
    if boxes.shape[0] >= _LEAST_TO_SORT_BY_PLACE:
        orders = both_orders(boxes[None], scores[None], groups)
        return _judge(boxes, scores, groups, orders, threshold, most, record)
    order = best_first(scores)
    return _judge(boxes, scores, groups, (order, order, None), threshold, most, record)


def _judge(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, orders: tuple[Tensor, Tensor, Tensor | None],
    threshold: float, most: int, record: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The rows, best first, and whether each of those is kept. They may end once `most` are."""
    count, (order, rows, ranks) = boxes.shape[0], orders
    table, length, _ = make_table(boxes, None, arithmetic_dtype(boxes), record, rows)

    # The tree's nodes: the boxes, then their runs of 32, then the runs of 32 of those.
    branches = blocks(count, 1024)
    nodes = branches * (1024 + 32 + 1)
    node_extents = table.new_empty((4, nodes))
    node_groups = None if groups is None else order.new_empty((2, nodes))
    # Each node's best rank, then each box's verdict, each rank's box, and the next rank to take.
    counters = order.new_empty(nodes + 2 * branches * 1024 + 1, dtype=torch.int32)
    tree = (node_extents, node_groups, counters)
    _build_tree.launch(
        branches,
        table,
        *tree,
        rows,
        ranks,
        groups,
        scores,
        record,
        length,
        count,
        branches,
        boxes.numel(),
        warps=8,
    )
    if threshold >= _ROUNDS_TO_ONE:
        return order, torch.ones_like(order, dtype=torch.bool)

    kept = order.new_empty(count, dtype=torch.bool)
    decided, stage = 0, max(most, _LEAST_A_STAGE)
    while True:  # Each launch takes up the ranks where the last left off.
        stage = min(stage, count - decided)
        _decide.launch(
            stage, table, *tree, kept, length, branches, threshold, ATOMIC=on_rocm(), warps=1, registers=64
        )
        decided += stage
        if decided == count:
            return order, kept
        release_launches()
        if kept[:decided].sum().item() >= most:
            return order[:decided], kept[:decided]
        stage = min(decided, _MOST_A_STAGE)


@Kernel
def _set_apart(
    given_boxes: tl.tensor, given_scores: tl.tensor, given_groups: tl.tensor, valid: tl.tensor,
    boxes: tl.tensor, scores: tl.tensor, groups: tl.tensor,
    sample_stride: tl.int64, row_stride: tl.int64, batch: tl.int64, count: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each sample gets groups of its own. Rows that are not valid become boxes of no area."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, sample = row < batch * count, row // count
    counts = tl.load(valid + row, inside, 0) != 0
    for column in tl.static_range(WIDTH):
        tl.store(
            boxes + row * WIDTH + column, tl.load(given_boxes + row * WIDTH + column, counts, 0.0), inside
        )
    tl.store(scores + row, tl.load(given_scores + row, counts, 0.0), inside)
    group = tl.load(given_groups + sample * sample_stride + (row - sample * count) * row_stride, counts, 0)
    tl.store(groups + row, group.to(tl.int64) + (sample << 40), inside)


@triton.jit
def _store_nodes(
    node_extents: tl.tensor, counters: tl.tensor, node: tl.tensor, nodes: tl.tensor, around: tl.tuple,
    rank: tl.tensor,
) -> None:  # fmt: skip
    for side in tl.static_range(4):
        tl.store(node_extents + side * nodes + node, around[side])
    tl.store(counters + node, rank)


@Kernel
def _build_tree(
    table: tl.tensor, node_extents: tl.tensor, node_groups: tl.tensor, counters: tl.tensor, rows: tl.tensor,
    ranks: tl.tensor, groups: tl.tensor, scores: tl.tensor, record: tl.tensor, length: tl.int64,
    count: tl.int64, branches: tl.int64, box_values: tl.int64,
) -> None:  # fmt: skip
    nodes, leaves = branches * (1024 + 32 + 1), branches * 1024
    branch = tl.program_id(0).to(tl.int64)
    twig = branch * 32 + tl.arange(0, 32)
    leaf = twig[:, None] * 32 + tl.arange(0, 32)[None, :]
    twig_node, branch_node = leaves + twig, leaves + branches * 32 + branch
    real, filled = leaf < count, tl.minimum(leaf, count - 1)

    row = tl.load(rows + filled)
    score = widen(tl.load(scores + row))
    record_fault(record, real & (score != score), box_values + row, score.to(tl.int64, bitcast=True))

    rank = filled if ranks is None else tl.load(ranks + row)
    tl.store(counters + nodes + leaf, _UNDECIDED)
    tl.store(counters + nodes + leaves + rank, leaf, real)
    tl.store(counters + nodes + 2 * leaves, 0, branch == 0)

    rank = tl.where(real, rank, _NO_RANK).to(tl.int32)
    around = extents(load_boxes(table + filled, length, False))
    around_twigs = joint_extents(around, 1)
    _store_nodes(node_extents, counters, leaf, nodes, around, rank)
    _store_nodes(node_extents, counters, twig_node, nodes, around_twigs, tl.min(rank, 1))
    _store_nodes(node_extents, counters, branch_node, nodes, joint_extents(around_twigs, 0), tl.min(rank))
    if groups is not None:
        group = tl.load(groups + row).to(tl.int64)
        tl.store(node_groups + leaf, group)
        tl.store(node_groups + nodes + leaf, group)
        tl.store(node_groups + twig_node, tl.min(group, 1))
        tl.store(node_groups + nodes + twig_node, tl.max(group, 1))
        tl.store(node_groups + branch_node, tl.min(group))
        tl.store(node_groups + nodes + branch_node, tl.max(group))


@triton.jit
def _may_hold_rivals(
    node_extents: tl.tensor, node_groups: tl.tensor, counters: tl.tensor, nodes: tl.tensor, node: tl.tensor,
    own: tl.tuple,
) -> tl.tensor:  # fmt: skip
    around, rank, group = own
    sides: tl.tuple = ()
    for side in tl.static_range(4):
        sides += (tl.load(node_extents + side * nodes + node),)
    may = extents_meet(sides, around) & (tl.load(counters + node) < rank)
    if node_groups is not None:
        may &= (tl.load(node_groups + node) <= group) & (group <= tl.load(node_groups + nodes + node))
    return may


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@UnfusedKernel
def _decide(
    table: tl.tensor, node_extents: tl.tensor, node_groups: tl.tensor, counters: tl.tensor, kept: tl.tensor,
    length: tl.int64, branches: tl.int64, threshold: tl.float32, ATOMIC: tl.constexpr,
) -> None:  # fmt: skip
    """Triton ignores `volatile` for AMD, where a warp would wait for ever. There verdicts are `ATOMIC`."""
    nodes, leaves = branches * (1024 + 32 + 1), branches * 1024
    verdicts, lane = counters + nodes, tl.arange(0, 32)
    rank = tl.atomic_add(verdicts + 2 * leaves, 1, sem="relaxed")
    place = tl.load(verdicts + leaves + rank)
    box = load_boxes(table + place, length, False)
    own = (extents(box), rank, rank if node_groups is None else tl.load(node_groups + place))

    beaten, searching = rank < 0, rank >= 0
    while searching:
        # Each lane can watch one undecided rival. If it meets a second, the search is repeated.
        watched, crowded = tl.full([32], -1, tl.int32), lane < 0
        first = 0
        while (first < branches) & ~beaten:
            branch_node = leaves + branches * 32 + tl.minimum(first + lane, branches - 1)
            near_branches = _may_hold_rivals(node_extents, node_groups, counters, nodes, branch_node, own)
            branch, near_branches = pop_first(near_branches & (first + lane < branches))
            while (branch < 32) & ~beaten:
                twigs = (first + branch) * 32
                twig_node = leaves + twigs + lane
                twig, near_twigs = pop_first(
                    _may_hold_rivals(node_extents, node_groups, counters, nodes, twig_node, own)
                )
                while (twig < 32) & ~beaten:
                    leaf = (twigs + twig) * 32 + lane
                    if ATOMIC:
                        verdict = tl.atomic_or(verdicts + leaf, 0, sem="relaxed")
                    else:
                        verdict = tl.load(verdicts + leaf, volatile=True)
                    rival = _may_hold_rivals(node_extents, node_groups, counters, nodes, leaf, own)
                    rival &= verdict != _REMOVED
                    if _any(rival):
                        iou = overlap(load_boxes(table + leaf, length, False), box, False, False)
                        rival &= iou.to(tl.float32) > threshold
                        beaten = _any(rival & (verdict == _KEPT))
                        crowded |= rival & (watched >= 0)
                        watched = tl.where(rival & (watched < 0), leaf, watched)
                    twig, near_twigs = pop_first(near_twigs)
                branch, near_branches = pop_first(near_branches)
            first += 32

        while _any(watched >= 0) & ~beaten:
            if ATOMIC:
                awaited = tl.atomic_or(verdicts + watched, 0, watched >= 0, sem="relaxed")
                awaited = tl.where(watched >= 0, awaited, _REMOVED)
            else:
                awaited = tl.load(verdicts + watched, watched >= 0, _REMOVED, volatile=True)
            beaten = _any(awaited == _KEPT)
            watched = tl.where(awaited == _UNDECIDED, watched, -1)
        searching = _any(crowded) & ~beaten
    if ATOMIC:
        tl.atomic_xchg(verdicts + place, tl.where(beaten, _REMOVED, _KEPT), sem="relaxed")
    else:
        tl.store(verdicts + place, tl.where(beaten, _REMOVED, _KEPT))
    tl.store(kept + rank, ~beaten)
