"""Every point in a ball, however many, for stand-ins."""

import torch
from torch import Tensor

from surefoot.ops._points import buffers
from surefoot.ops._points.conventions import Style


def all_in_ball(
    op: str, queries: Tensor, points: Tensor, inner: float, outer: float,
    query_lengths: Tensor | None = None, lengths: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """int32 rows in rising order, padded with -1 to the fullest ball's number, or to 1."""
    room = 64
    while True:
        rows = queries.new_empty((*queries.shape[:-1], room), dtype=torch.int32)
        buffers.find_in_ball(op, queries, points, rows, inner, outer, Style(), query_lengths, lengths)
        if (most := int((rows >= 0).flatten(0, -2).any(0).sum())) < room:
            return rows[..., : max(most, 1)]
        room *= 4


def squared_distances(queries: Tensor, points: Tensor, rows: Tensor, absent: float) -> Tensor:
    """From `(M, 3)` queries to their `(M, K)` rows of `(N, 3)` points, and `absent` where a row is -1."""
    offsets = (
        points.detach()[rows] - queries.detach()[:, None]
        if len(points)
        else queries.new_zeros(*rows.shape, 3)
    )
    return offsets.square_().sum(2).masked_fill_(rows < 0, absent)


def nearest_first(queries: Tensor, points: Tensor, rows: Tensor) -> Tensor:
    return rows.gather(1, squared_distances(queries, points, rows, torch.inf).argsort(stable=True))


def as_pairs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The query and the point of each entry of `(M, K)` rows that is not -1."""
    query, slot = (rows >= 0).nonzero(as_tuple=True)
    return query, rows[query, slot].long()
