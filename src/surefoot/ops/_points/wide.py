"""Nearest rows in more than three dimensions, where an index does not pay, in torch."""

import torch
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype

_PAIRS_AT_ONCE = 2**25


def nearest_rows(
    queries: Tensor,
    points: Tensor,
    k: int,
    query_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    """`(M, k)`, padded with -1."""
    rows, start = queries.new_full((len(queries), k), -1, dtype=torch.int64), 0
    asking = [len(queries)] if query_lengths is None else query_lengths.tolist()
    real = arithmetic_dtype(points)
    clouds = points.detach().to(real).split([len(points)] if lengths is None else lengths.tolist())
    for own, found, cloud in zip(
        queries.detach().to(real).split(asking), rows.split(asking), clouds, strict=True
    ):
        count, step = min(k, len(cloud)), _PAIRS_AT_ONCE // max(len(cloud), 1) + 1
        for part, result in zip(own.split(step), found.split(step), strict=True):
            result[:, :count] = start + torch.cdist(part, cloud).topk(count, largest=False).indices
        start += len(cloud)
    return rows
