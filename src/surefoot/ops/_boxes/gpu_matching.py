"""Matching in Triton. A warp holds a block of anchors and visits only the targets that reach it.

A target's best IoU is kept twice by atomic maxima, above the index of its first and of its last best anchor.
A second pass finds the ties, which can lie only between those two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.compiling import compiled_together
from surefoot._runtime.launch import Kernel, UnfusedKernel, blocks
from surefoot.ops._boxes.checks import result_dtype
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

# An IoU's float32 bits take 30, and order as the numbers do.
_INDEX_BITS = tl.constexpr(33)
_LAST_INDEX = tl.constexpr(2**33 - 1)
_ANCHORS = 32


@compiled_together
def match(
    targets: Tensor,
    anchors: Tensor,
    anchor_iou: Tensor,
    anchor_target: Tensor,
    target_iou: Tensor,
    target_anchor: Tensor,
    claimed_by: Tensor,
    record: Tensor,
) -> None:
    batched, shared = targets.ndim == 3, anchors.ndim == 2
    samples, m, n = targets.shape[0] if batched else 1, targets.shape[-2], anchors.shape[-2]
    if batched:
        targets, anchors = targets.flatten(0, 1), anchors.flatten(0, -2)
    table, length, start = make_table(targets, anchors, result_dtype(targets, anchors), record)
    if samples * m * n == 0:
        return
    # Targets are read in runs of 32, and those of a batch's last sample may end past `start`.
    best = targets.new_zeros(2 * start + 32, dtype=torch.int64)
    for iou, index in ((anchor_iou, anchor_target), (None, claimed_by)):
        _scan_targets.launch(
            samples * blocks(n, _ANCHORS),
            table,
            best,
            iou,
            index,
            length,
            start,
            m,
            n,
            ANCHORS=_ANCHORS,
            BATCHED=batched,
            SHARED=shared,
            warps=1,
        )
    _unpack.launch(start // BLOCK, best, target_iou, target_anchor, samples * m, BLOCK=BLOCK)


@triton.jit
def _iou_in(packed: tl.tensor) -> tl.tensor:
    return (packed >> _INDEX_BITS).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _first_anchor_in(packed: tl.tensor) -> tl.tensor:
    return (packed & _LAST_INDEX) ^ _LAST_INDEX


@triton.jit
def _offer(firsts: tl.tensor, lasts: tl.tensor, iou: tl.tensor, first_anchor: tl.tensor) -> None:
    bits = iou.to(tl.int32, bitcast=True)
    top = tl.max(bits)
    if top > 0:
        own = tl.arange(0, iou.shape[0])
        high = top.to(tl.int64) << _INDEX_BITS
        first, last = tl.min(tl.where(bits == top, own, iou.shape[0])), tl.max(tl.where(bits == top, own, 0))
        # As vectors, whose unused results the warp need not wait for.
        word = tl.arange(0, 32)
        packed = high | tl.where(word == 0, (first_anchor + first) ^ _LAST_INDEX, first_anchor + last)
        tl.atomic_max(tl.where(word == 0, firsts, lasts), packed, word < 2, sem="relaxed")


@UnfusedKernel
def _scan_targets(
    table: tl.tensor, best: tl.tensor, anchor_iou: tl.tensor, anchor_index: tl.tensor, length: tl.int64,
    start: tl.int64, m: tl.int64, n: tl.int64, ANCHORS: tl.constexpr, BATCHED: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:  # fmt: skip
    """The first pass or, without `anchor_iou`, the second. `SHARED` anchors serve a whole batch."""
    block = tl.program_id(0).to(tl.int64)
    if BATCHED:
        sample, block = block // tl.cdiv(n, ANCHORS), block % tl.cdiv(n, ANCHORS)
    first_anchor = block * ANCHORS
    anchor = first_anchor + tl.arange(0, ANCHORS)
    anchors = load_boxes(
        table + start + (anchor if SHARED else sample * n + tl.minimum(anchor, n - 1)), length, False
    )
    if BATCHED:
        table, best, anchor_index = table + sample * m, best + sample * m, anchor_index + sample * n
        if anchor_iou is not None:
            anchor_iou += sample * n
    around = joint_extents(extents(anchors), 0)
    highest = tl.zeros([ANCHORS], tl.float32)
    winner = tl.full([ANCHORS], -1 if anchor_iou is None else 0, tl.int64)

    first = tl.zeros([], tl.int64)
    while first < m:
        some = first + tl.arange(0, 32)
        near = (some < m) & extents_meet(extents(load_boxes(table + some, length, False)), around)
        if anchor_iou is None:
            near &= _first_anchor_in(tl.load(best + some)) < first_anchor + ANCHORS
            near &= (tl.load(best + start + some) & _LAST_INDEX) >= first_anchor
        lane, near = pop_first(near)
        while lane < 32:
            target = first + lane
            iou = overlap(load_boxes(table + target, length, False), anchors, False, False).to(tl.float32)
            better = iou > highest
            if anchor_iou is None:
                better &= iou == _iou_in(tl.load(best + target))
            else:
                _offer(best + target, best + start + target, iou, first_anchor)
            highest, winner = tl.where(better, iou, highest), tl.where(better, target, winner)
            lane, near = pop_first(near)
        first += 32
    if anchor_iou is not None:
        tl.store(anchor_iou + anchor, highest, anchor < n)
    tl.store(anchor_index + anchor, winner, anchor < n)


@Kernel
def _unpack(
    best: tl.tensor, target_iou: tl.tensor, target_anchor: tl.tensor, m: tl.int64, BLOCK: tl.constexpr
) -> None:
    target = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    packed = tl.load(best + target)
    tl.store(target_iou + target, _iou_in(packed), target < m)
    tl.store(target_anchor + target, tl.where(packed == 0, 0, _first_anchor_in(packed)), target < m)
