"""The two orders that NMS puts boxes in, and the list of those that it keeps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.compiling import release_launches
from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._boxes.gpu_sort import LAST_KEY, sort_rows
from surefoot.ops._boxes.gpu_table import widen

_MOST_TO_LIST = 2**17  # One program lists them.


def best_first(scores: Tensor) -> Tensor:
    """The rows by falling score, and by rising index among equals. It compares every pair."""
    count = scores.shape[0]
    order = scores.new_empty(count, dtype=torch.int64)
    _place_by_counting.launch(blocks(count, 16), scores, order, count, OWN=16, OTHERS=256)
    return order


def kept_rows(order: Tensor, kept: Tensor) -> Tensor:
    """`order[kept]`, in a fraction of the launches."""
    count = order.shape[0]
    if count > _MOST_TO_LIST:
        release_launches()
        return order[kept]
    listed = order.new_empty(count + 1)
    _list_kept.launch(1, order, kept, listed, count, BLOCK=4096, warps=16)
    release_launches()
    return listed[: listed[count].item()]


def both_orders(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, valid: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each sample of dense `(B, N, ...)` inputs, with the rows that are not `valid` last.

    Returns:
        Flat rows by falling score; the same so that neighbours in a group stand together, which affects only
        the speed; and each row's rank.
    """
    keys = scores.new_empty((2, *scores.shape), dtype=torch.int64)
    sizes = (scores.numel(), boxes.shape[2])
    _make_keys.launch(blocks(scores.numel(), 256), boxes, scores, groups, valid, keys, *sizes, BLOCK=256)
    (order, rows), places = sort_rows(keys)
    return order, rows, places[0]


def list_best(order: Tensor, kept: Tensor, valid: Tensor, rows: Tensor, real: Tensor) -> None:
    """Fill `rows` with each sample's first rows that are kept and `valid`, and mark those in `real`."""
    _list_best.launch(
        len(rows), order, kept, valid, rows, real, valid.shape[1], rows.shape[1], BLOCK=2048, warps=16
    )


@triton.jit
def _usual_side(boxes: tl.tensor, count: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The geometric mean among the first boxes, or 1 if none has a side."""
    row = tl.arange(0, BLOCK)
    side = widen(tl.load(boxes + row * width + width // 2, row < count, 0.0))
    side = (side - widen(tl.load(boxes + row * width, (row < count) & (width == 4), 0.0))).to(tl.float32)
    sound = (side > 0) & (side < float("inf"))
    return tl.exp2(tl.sum(tl.log2(tl.where(sound, side, 1.0))) / tl.maximum(tl.sum(sound.to(tl.int32)), 1))


@Kernel
def _make_keys(
    boxes: tl.tensor, scores: tl.tensor, groups: tl.tensor, valid: tl.tensor, keys: tl.tensor,
    count: tl.int64, width: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The key of a place is fifteen bits of the group, above the interleaved bits of x and y."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    score = widen(_load_scores(scores, row, count))
    bits = tl.where(score == 0, 0, score.to(tl.int64, bitcast=True))
    by_score = tl.where(bits < 0, bits & LAST_KEY, -1 - bits)
    by_place, per_unit = tl.zeros([BLOCK], tl.int64), 256 / _usual_side(boxes, count, width, BLOCK)
    for axis in tl.static_range(2):
        # A scene wraps around every 65,536 sides, so the keys need no range.
        place = widen(tl.load(boxes + row * width + axis, row < count, 0.0)) * per_unit
        cell = tl.where(tl.abs(place) < 1e18, place, 0.0).to(tl.int64) & 0xFFFFFF
        cell = (cell | (cell << 16)) & 0x0000FFFF0000FFFF
        cell = (cell | (cell << 8)) & 0x00FF00FF00FF00FF
        cell = (cell | (cell << 4)) & 0x0F0F0F0F0F0F0F0F
        cell = (cell | (cell << 2)) & 0x3333333333333333
        by_place |= ((cell | (cell << 1)) & 0x5555555555555555) << axis
    if groups is not None:
        by_place |= (tl.load(groups + row, row < count, 0).to(tl.int64) % 32749 & 0x7FFF) << 48
    if valid is not None:
        counts = tl.load(valid + row, row < count, 0) != 0
        by_score, by_place = tl.where(counts, by_score, LAST_KEY), tl.where(counts, by_place, LAST_KEY)
    tl.store(keys + row, by_score, row < count)
    tl.store(keys + count + row, by_place, row < count)


@triton.jit
def _load_scores(scores: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """NaN is an error elsewhere, but must still get a place of its own."""
    values = tl.load(scores + row, row < count, -float("inf"))
    values = values if values.dtype == tl.float64 else values.to(tl.float32)
    return tl.where(values == values, values, float("inf"))


@Kernel
def _place_by_counting(
    scores: tl.tensor, order: tl.tensor, count: tl.int32, OWN: tl.constexpr, OTHERS: tl.constexpr
) -> None:
    row = tl.program_id(0) * OWN + tl.arange(0, OWN)
    own = _load_scores(scores, row, count)[:, None]
    better = tl.zeros([OWN, OTHERS], tl.int32)
    first = 0
    while first < count:
        other_row = first + tl.arange(0, OTHERS)[None, :]
        other = _load_scores(scores, other_row, count)
        better += ((other > own) | ((other == own) & (other_row < row[:, None]))).to(tl.int32)
        first += OTHERS
    tl.store(order + tl.sum(better, 1), row, row < count)


@Kernel
def _list_kept(
    order: tl.tensor, kept: tl.tensor, listed: tl.tensor, count: tl.int32, BLOCK: tl.constexpr
) -> None:
    """Their number goes after the last slot."""
    total = 0
    first = 0
    while first < count:
        rank = first + tl.arange(0, BLOCK)
        stays = tl.load(kept + rank, rank < count, 0).to(tl.int32)
        tl.store(listed + (total - 1) + tl.cumsum(stays), tl.load(order + rank, rank < count), stays != 0)
        total += tl.sum(stays)
        first += BLOCK
    tl.store(listed + count, total)


@Kernel
def _list_best(
    order: tl.tensor, kept: tl.tensor, valid: tl.tensor, rows: tl.tensor, real: tl.tensor, count: tl.int64,
    most: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sample, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total, first, more = 0, 0, count > 0
    while more:
        inside, rank = first + lane < count, sample * count + first + lane
        row = tl.load(order + rank, inside, 0)
        counts = tl.load(valid + row, inside, 0) != 0
        stays = counts & (tl.load(kept + rank, inside, 0) != 0)
        slot = total + tl.cumsum(stays.to(tl.int32)) - 1
        tl.store(rows + sample * most + slot, row - sample * count, stays & (slot < most))
        total += tl.sum(stays.to(tl.int32))
        first += BLOCK
        more = (total < most) & (tl.sum(counts.to(tl.int32)) == BLOCK)
    done = 0
    while done < most:
        column = done + lane
        tl.store(real + sample * most + column, column < total, column < most)
        tl.store(rows + sample * most + column, 0, (column >= total) & (column < most))
        done += BLOCK
