"""PV-RCNN++'s small grids around each query, in torch."""

import math

import torch
from torch import Tensor

from surefoot.ops._points.balls import all_in_ball, as_pairs

_PAIRS_AT_ONCE = 2**26


def surrounding(
    queries: Tensor, points: Tensor, query_lengths: Tensor, lengths: Tensor, reach: float, ball: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """In order, each query, point and their offset, if it is at most `reach` in length or on each axis."""
    radius = 1.001 * reach * (1 if ball else math.sqrt(3))
    query, point = as_pairs(all_in_ball("vector_pool", queries, points, 0, radius, query_lengths, lengths))
    offsets = points[point] - queries[query]
    near = (offsets.square().sum(1) <= reach**2 if ball else offsets.abs().amax(1) <= reach).nonzero()[:, 0]
    return query[near], point[near], offsets[near]


def ranks(groups: Tensor) -> Tensor:
    """Each entry's place in its run, for groups in rising order."""
    return torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)


def cells_of(offsets: Tensor, reach: float, sides: tuple[int, int, int]) -> Tensor:
    """With z fastest. Only the number is clamped, so a point on a far face lands in the next row."""
    x, y, z = ((offsets + reach) / offsets.new_tensor([2 * reach / side for side in sides])).floor().long().T
    return ((x * sides[1] + y) * sides[2] + z).clamp_(0, math.prod(sides) - 1)


def firsts(keys: Tensor) -> Tensor:
    """Where each value first comes, in rising order."""
    values, order = keys.sort(stable=True)
    return order[ranks(values) == 0].sort().values


def three_nearest(centres: Tensor, points: Tensor, listed: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    """For `(M, G, 3)` centres, the nearest of the rows that each `(start, count)` picks from `listed`.

    Returns rows and squared distances. The nearest fills in for any that are lacking, or else -1 and
    infinity.
    """
    rows, squares = listed.new_full(centres.shape, -1), torch.full_like(centres, math.inf)
    if not listed.numel():
        return rows, squares
    sizes, order = spans[:, 1].sort(descending=True)
    counts, done = sizes.tolist(), 0
    while done < len(counts) and counts[done]:
        slots = torch.arange(max(counts[done], 3), device=points.device)
        part = order[done : done + max(_PAIRS_AT_ONCE // (len(slots) * centres.shape[1]), 1)]
        real = slots < spans[part, 1:]
        near = listed[(spans[part, :1] + slots).where(real, 0)].where(real, -1)
        x, y, z = (
            (centres[part, :, axis, None] - points[near, axis][:, None]).square_() for axis in range(3)
        )
        apart = x.add_(y).add_(z)
        best, slot = torch.where(real[:, None], apart, math.inf).topk(3, largest=False)
        found = near[:, None].expand(-1, centres.shape[1], -1).gather(2, slot)
        rows[part], squares[part] = (
            found.where(found >= 0, found[..., :1]),
            best.where(found >= 0, best[..., :1]),
        )
        done += len(part)
    return rows, squares
