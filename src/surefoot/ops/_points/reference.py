"""The definitions of the point operators, by trying every pair."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def farthest_point_sample(points: Tensor, count: Any, *, lengths: Any = None) -> Tensor:
    if points.ndim == 3:
        return torch.stack([farthest_point_sample(cloud, count) for cloud in points])
    owners, taken = _owners(points, lengths), []
    clouds = 1 if lengths is None else len(lengths)
    for cloud, wanted in enumerate(count if isinstance(count, Sequence) else [count] * clouds):
        nearest = torch.where(owners == cloud, math.inf, -1).double()
        for _ in range(wanted):
            taken.append(int(nearest.argmax()) if (nearest >= 0).any() else -1)
            if taken[-1] >= 0:
                nearest = nearest.minimum((points.double() - points[taken[-1]]).square().sum(1))
                nearest[taken[-1]] = -1
    return torch.tensor(taken, dtype=torch.int64)


def knn(queries: Tensor, points: Tensor, k: int, **batch: Any) -> tuple[Tensor, Tensor]:
    squares, rows = _squares(queries, points, k, **batch).sort(stable=True)
    return rows.where(squares.isfinite(), -1)[..., :k], squares[..., :k].sqrt()


def ball_query(queries: Tensor, points: Tensor, radius: float, k: int, **batch: Any) -> Tensor:
    outside, rows = (_squares(queries, points, k, **batch) >= radius**2).sort(stable=True)
    return rows.where(~outside, -1)[..., :k]


def group_points(features: Tensor, indices: Tensor) -> Tensor:
    if features.ndim == 3:
        return torch.stack(list(map(group_points, features, indices)))
    return torch.nn.functional.pad(features.double(), (0, 0, 0, 1))[indices]


def knn_interpolate(queries: Tensor, points: Tensor, features: Tensor, k: int = 3, **batch: Any) -> Tensor:
    rows, distances = knn(queries, points, k, **batch)
    weights = 1 / (distances + 1e-8)
    weights = (weights / weights.sum(-1, keepdim=True)).nan_to_num(0)
    return (group_points(features, rows) * weights[..., None]).sum(-2)


def _squares(
    queries: Tensor, points: Tensor, k: int, query_lengths: Any = None, lengths: Any = None
) -> Tensor:
    """Infinite between clouds, and in `k` further columns."""
    squares = (queries.double()[..., None, :] - points[..., None, :, :]).detach().square().sum(-1)
    together = _owners(queries, query_lengths)[:, None] == _owners(points, lengths)
    return torch.nn.functional.pad(squares.where(together, math.inf), (0, k), value=math.inf)


def _owners(points: Tensor, lengths: Any) -> Tensor:
    return torch.repeat_interleave(torch.as_tensor([points.shape[-2]] if lengths is None else lengths))
