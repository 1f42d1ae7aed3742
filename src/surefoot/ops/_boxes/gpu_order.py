"""The two orders that NMS puts boxes in, and the list of those that it keeps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._boxes.gpu_table import widen

# Up to here, comparing every pair in one launch is faster than the several launches of a sort.
_MOST_TO_COUNT = 8192


def best_first(scores: Tensor) -> Tensor:
    """The rows by falling score, and by rising index among equals."""
    count = scores.shape[0]
    if count > _MOST_TO_COUNT:
        return scores.argsort(descending=True, stable=True)
    order = scores.new_empty(count, dtype=torch.int64)
    _place_by_counting.launch(blocks(count, 16), scores, order, count, OWN=16, OTHERS=256)
    return order


def kept_rows(order: Tensor, kept: Tensor) -> Tensor:
    """`order[kept]`, in a fraction of the launches."""
    count = order.shape[0]
    if count > _MOST_TO_COUNT * 16:
        return order[kept]
    listed = order.new_empty(count + 1)
    _list_kept.launch(1, order, kept, listed, count, BLOCK=4096, warps=16)
    return listed[: listed[count].item()]


def ranks_by_place(boxes: Tensor, groups: Tensor | None, order: Tensor) -> Tensor:
    """The ranks, sorted so that neighbours in a group stand together. It affects only the speed."""
    keys = torch.empty_like(order)
    # Centred on the first box, both axes can share one range, which is the faster reduction.
    least, most = (boxes[:, :2] - boxes[:1, :2]).aminmax()
    _z_order_keys.launch(
        blocks(len(boxes), 256),
        boxes,
        groups,
        order,
        least,
        most,
        keys,
        len(boxes),
        boxes.shape[1],
        BLOCK=256,
    )
    return keys.argsort()


@Kernel
def _z_order_keys(
    boxes: tl.tensor, groups: tl.tensor, order: tl.tensor, least: tl.tensor, most: tl.tensor, keys: tl.tensor,
    count: tl.int64, width: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fifteen bits of the group, above the interleaved bits of x and y."""
    rank = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(order + rank, rank < count, 0)
    low, high = widen(tl.load(least)), widen(tl.load(most))
    key = tl.zeros([BLOCK], tl.int64)
    for axis in tl.static_range(2):
        share = (widen(tl.load(boxes + row * width + axis)) - widen(tl.load(boxes + axis)) - low) / (
            high - low
        )
        cell = (tl.where(share > 0, tl.minimum(share, 1.0), 0.0) * (2**24 - 1)).to(tl.int64)
        cell = (cell | (cell << 16)) & 0x0000FFFF0000FFFF
        cell = (cell | (cell << 8)) & 0x00FF00FF00FF00FF
        cell = (cell | (cell << 4)) & 0x0F0F0F0F0F0F0F0F
        cell = (cell | (cell << 2)) & 0x3333333333333333
        key |= ((cell | (cell << 1)) & 0x5555555555555555) << axis
    if groups is not None:
        key |= (tl.load(groups + row).to(tl.int64) % 32749 & 0x7FFF) << 48
    tl.store(keys + rank, key, rank < count)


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
