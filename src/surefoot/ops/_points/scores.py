"""PAConv's weighting: each neighbour's `M` features, less its centre's, summed by its `M` scores.

Features are `(B, N, M, C)`, scores `(B, Q, K, M)` and neighbours `(B, Q, K)`. The first neighbour is the
centre, and one that is not a point counts for nothing. No `(B, Q, K, M, C)` tensor is made.
"""

import torch
from torch import Tensor

from surefoot.ops._points import buffers
from surefoot.ops._points.conventions import Layout

_OP = "assign_score_withk"


def weigh(points: Tensor, centres: Tensor, scores: Tensor, neighbours: Tensor) -> Tensor:
    """`(B, Q, K, C)`."""
    rows, scores = _rows(points, scores, neighbours)
    return _gathered(points.flatten(1, 2), rows, scores).sub_(
        scores @ _gathered(centres.flatten(1, 2), rows[:, :, 0])
    )


def weigh_backward(
    gradient: Tensor,
    points: Tensor,
    centres: Tensor,
    scores: Tensor,
    neighbours: Tensor,
    totals: list[Tensor],
) -> None:
    """Adds to `totals`, the gradients of points, centres and scores."""
    (rows, scores), gradient = _rows(points, scores, neighbours), gradient.contiguous()
    buffers.gather(_OP, totals[0].flatten(1, 2), rows, scores, gradient, Layout.ROWS, backward=True)
    buffers.gather(
        _OP, totals[1].flatten(1, 2), rows[:, :, 0], None, -scores.mT @ gradient, Layout.ROWS, backward=True
    )
    own = [torch.linalg.vecdot(_gathered(points.flatten(1, 2), each), gradient) for each in rows.unbind(3)]
    totals[2] += (torch.stack(own, 3) - gradient @ _gathered(centres.flatten(1, 2), rows[:, :, 0]).mT) * (
        rows >= 0
    )


def _rows(points: Tensor, scores: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    count, kinds = points.shape[1:3]
    real = ((neighbours >= 0) & (neighbours < count))[..., None]
    rows = neighbours.int()[..., None] * kinds + torch.arange(kinds, dtype=torch.int32, device=points.device)
    return rows.where(real, -1), scores * real


def _gathered(features: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    gathered = features.new_empty(*(rows.shape if weights is None else rows.shape[:-1]), features.shape[2])
    return buffers.gather(_OP, features, rows, weights, gathered, Layout.ROWS, checked=False)
