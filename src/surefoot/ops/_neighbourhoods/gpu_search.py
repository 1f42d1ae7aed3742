"""An exact search for nearest points in Triton.

A warp takes a few points that are close along the tree's curve. It starts from the leaves around them, and
then opens every box that is nearer to one of them than the worst point that it holds so far.

A key is the bits of a squared distance, whose last eight are replaced by its place in the tile. One integer
minimum or maximum then finds both.
"""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks, power_of_two
from surefoot.ops._neighbourhoods import tree
from surefoot.ops._neighbourhoods.gpu_axes import load_vector

_FAN_OUT = tl.constexpr(tree.FAN_OUT)
_BRANCHES_AT_ONCE = tl.constexpr(128)
_PLACE = tl.constexpr(255)
_FAR = tl.constexpr(0x7FF0000000000000)  # Infinity.
_QUERIES, _LEAST_SLOTS = 8, 64


def find_nearest(points: Tensor, members: Tensor) -> None:
    (count, size), built = members.shape, tree.build_tree(points)
    slots = power_of_two(max(size, _LEAST_SLOTS), most=_PLACE.value + 1)
    _search.launch(
        blocks(count, _QUERIES), *built, members, count, size, QUERIES=_QUERIES, SLOTS=slots, warps=1
    )


@Kernel
def _search(
    order: tl.tensor, points: tl.tensor, leaves: tl.tensor, branches: tl.tensor, members: tl.tensor,
    count: tl.int64, size: tl.int64, QUERIES: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * QUERIES
    row, slot = (first + tl.arange(0, QUERIES))[:, None], tl.arange(0, SLOTS)[None, :]
    x, y, z = load_vector(points + tl.minimum(row, count - 1) * 3)
    held = tl.zeros([QUERIES, SLOTS], tl.int32)
    keys = tl.where(slot < size, held.to(tl.int64) + slot + _FAR, -1)
    worst = tl.max(keys, 1)[:, None]

    leaf_count, reach = tl.cdiv(count, _FAN_OUT), tl.cdiv(size, 2 * _FAN_OUT)
    low, high = (
        tl.maximum(first // _FAN_OUT - reach, 0),
        tl.minimum(first // _FAN_OUT + reach + 1, leaf_count),
    )
    leaf = low
    while leaf < high:
        keys, held, worst = _offer_leaf(points, leaf, count, x, y, z, keys, held, worst)
        leaf += 1

    lows, highs = (tl.min(x), tl.min(y), tl.min(z)), (tl.max(x), tl.max(y), tl.max(z))
    lane, child = tl.arange(0, _BRANCHES_AT_ONCE), tl.arange(0, _FAN_OUT)[None, :]
    branch_count, start = tl.cdiv(leaf_count, _FAN_OUT), first * 0
    # Beginning with its own branches tightens the bound before the far ones are tried.
    rounds, own_round = tl.cdiv(branch_count, _BRANCHES_AT_ONCE), low // (_FAN_OUT * _BRANCHES_AT_ONCE)
    while start < rounds:
        base = (start + own_round) % rounds * _BRANCHES_AT_ONCE
        boxes = branches + tl.minimum(base + lane, branch_count - 1) * 6
        far = tl.where(base + lane < branch_count, _keys(_squared_gap(boxes, lows, highs), lane), _FAR)
        nearest = tl.min(far)
        while (nearest | _PLACE) < tl.max(worst):
            eldest = (base + (nearest & _PLACE)) * _FAN_OUT
            children = eldest + child
            unseen = (children < leaf_count) & ((children < low) | (children >= high))
            gaps = _squared_gap(leaves + tl.minimum(children, leaf_count - 1) * 6, (x, y, z), (x, y, z))
            near = tl.where(unseen, _keys(gaps, child), _FAR)
            chosen = tl.min(tl.where((near | _PLACE) < worst, near, _FAR))
            while chosen < _FAR:
                keys, held, worst = _offer_leaf(
                    points, eldest + (chosen & _PLACE), count, x, y, z, keys, held, worst
                )
                near = tl.where(child == (chosen & _PLACE), _FAR, near)
                chosen = tl.min(tl.where((near | _PLACE) < worst, near, _FAR))
            far = tl.where(far == nearest, _FAR, far)
            nearest = tl.min(far)
        start += 1

    rank, left = tl.zeros([QUERIES, SLOTS], tl.int32), size.to(tl.int32)
    while left > 0:
        left -= 1
        rank, keys = tl.where(keys == worst, left, rank), tl.where(keys == worst, -1, keys)
        worst = tl.max(keys, 1)[:, None]
    wanted = (row < count) & (slot < size)
    targets = members + tl.load(order + row, row < count, 0) * size + rank
    tl.store(targets, tl.load(order + held, wanted, 0).to(tl.int32), wanted)


@triton.jit
def _offer_leaf(
    points: tl.tensor, leaf: tl.tensor, count: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor,
    keys: tl.tensor, held: tl.tensor, worst: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each query swaps its worst for the leaf's best, for as long as that is nearer."""
    child, eldest = tl.arange(0, _FAN_OUT)[None, :], leaf * _FAN_OUT
    px, py, pz = load_vector(points + tl.minimum(eldest + child, count - 1) * 3)
    px, py, pz = px - x, py - y, pz - z
    offers = tl.where(eldest + child < count, _keys(px * px + py * py + pz * pz, child), _FAR)
    best = tl.min(offers, 1)[:, None]
    while tl.max(((best | _PLACE) < worst).to(tl.int32)) > 0:
        swapped = (keys == worst) & ((best | _PLACE) < worst)
        keys = tl.where(swapped, (best | _PLACE) - _PLACE + (worst & _PLACE), keys)
        held = tl.where(swapped, (eldest + (best & _PLACE)).to(tl.int32), held)
        offers = tl.where(offers == best, _FAR, offers)
        best, worst = tl.min(offers, 1)[:, None], tl.max(keys, 1)[:, None]
    return keys, held, worst


@triton.jit
def _keys(squares: tl.tensor, place: tl.tensor) -> tl.tensor:
    return (squares.to(tl.int64, bitcast=True) | _PLACE) - _PLACE + place


@triton.jit
def _squared_gap(boxes: tl.tensor, lows: tl.tuple, highs: tl.tuple) -> tl.tensor:
    x = _gap(boxes, lows[0], highs[0])
    y = _gap(boxes + 1, lows[1], highs[1])
    z = _gap(boxes + 2, lows[2], highs[2])
    return x * x + y * y + z * z


@triton.jit
def _gap(boxes: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    gap = tl.maximum(tl.load(boxes) - high, low - tl.load(boxes + 3))
    return tl.where(gap > 0, gap, 0)
