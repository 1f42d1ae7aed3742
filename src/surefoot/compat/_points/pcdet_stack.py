"""OpenPCDet's `pointnet2_stack_cuda`: `(N, C)` rows, with the number in each cloud."""

import torch
from torch import Tensor

from surefoot.compat._points.pcdet_batch import farthest_point_sampling_wrapper
from surefoot.compat._shared.pointnet import STACKED_BALL
from surefoot.ops._points import buffers, local_grids
from surefoot.ops._points.conventions import Layout, Style

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "query_stacked_local_neighbor_idxs_wrapper_stack",
    "query_three_nn_by_stacked_local_idxs_wrapper_stack",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
    "vector_pool_grad_wrapper",
    "vector_pool_wrapper",
    "voxel_query_wrapper",
]

_SAMPLE, _THREE_NEAREST = Style(missing=0, repeats=1), Style(missing=0, squared=1)
_MOST_LISTED = 1000


def stack_farthest_point_sampling_wrapper(
    points: Tensor, _scratch: Tensor, lengths: Tensor, indices: Tensor, counts: Tensor
) -> None:
    buffers.sample("stack_farthest_point_sample", points, indices, _SAMPLE, lengths.tolist(), counts.tolist())


def ball_query_wrapper(
    _batch: int, _queries: int, radius: float, _k: int, queries: Tensor, query_lengths: Tensor,
    points: Tensor, lengths: Tensor, indices: Tensor,
) -> None:  # fmt: skip
    buffers.find_in_ball(
        "ball_query", queries, points, indices, 0, radius, STACKED_BALL, query_lengths, lengths
    )


def voxel_query_wrapper(
    _queries: int, _depth: int, _height: int, _width: int, _k: int, radius: float, z: int, y: int, x: int,
    queries: Tensor, points: Tensor, cells: Tensor, grid: Tensor, indices: Tensor,
) -> None:  # fmt: skip
    buffers.find_in_window("voxel_query", queries, points, cells, grid, indices, (z, y, x), radius)


def group_points_wrapper(
    _batch: int, _queries: int, _channels: int, _k: int, features: Tensor, lengths: Tensor, indices: Tensor,
    query_lengths: Tensor, grouped: Tensor,
) -> None:  # fmt: skip
    buffers.gather(
        "grouping_operation", features, indices, None, grouped, Layout.STACKED, query_lengths, lengths
    )


def group_points_grad_wrapper(
    _batch: int, _queries: int, _channels: int, _points: int, _k: int, gradient: Tensor, indices: Tensor,
    query_lengths: Tensor, lengths: Tensor, total: Tensor,
) -> None:  # fmt: skip
    buffers.gather(
        "grouping_operation", total, indices, None, gradient, Layout.STACKED, query_lengths, lengths, True
    )


def three_nn_wrapper(
    queries: Tensor, query_lengths: Tensor, points: Tensor, lengths: Tensor, squares: Tensor, indices: Tensor
) -> None:
    buffers.find_nearest(
        "three_nn", queries, points, indices, squares, _THREE_NEAREST, query_lengths, lengths
    )


def three_interpolate_wrapper(features: Tensor, indices: Tensor, weights: Tensor, output: Tensor) -> None:
    buffers.gather("three_interpolate", features, indices, weights, output, Layout.ROWS)


def three_interpolate_grad_wrapper(gradient: Tensor, indices: Tensor, weights: Tensor, total: Tensor) -> None:
    buffers.gather("three_interpolate", total, indices, weights, gradient, Layout.ROWS, backward=True)


def query_stacked_local_neighbor_idxs_wrapper_stack(
    points: Tensor, lengths: Tensor, queries: Tensor, query_lengths: Tensor, listed: Tensor, spans: Tensor,
    total: Tensor, _room_each: int, reach: float, most: int, kind: int,
) -> None:  # fmt: skip
    """If `total` comes out longer than `listed`, the caller tries again with more room."""
    query, point, _ = local_grids.surrounding(queries, points, query_lengths, lengths, reach, kind == 1)
    kept = local_grids.ranks(query) < (min(most, _MOST_LISTED) if most > 0 else _MOST_LISTED)
    point, counts = point[kept], query[kept].bincount(minlength=len(queries))
    spans.copy_(torch.stack([counts.cumsum(0) - counts, counts], dim=1))
    total += len(point)
    listed[: len(point)] = point[: len(listed)]


def query_three_nn_by_stacked_local_idxs_wrapper_stack(
    points: Tensor, _queries: Tensor, centres: Tensor, indices: Tensor, squares: Tensor, listed: Tensor,
    spans: Tensor, *_sizes: int,
) -> None:  # fmt: skip
    indices[:], squares[:] = local_grids.three_nearest(centres, points, listed, spans)


def vector_pool_wrapper(
    points: Tensor, lengths: Tensor, features: Tensor, queries: Tensor, query_lengths: Tensor, sums: Tensor,
    offset_sums: Tensor, counts: Tensor, members: Tensor, x: int, y: int, z: int, reach: float,
    with_offsets: int, room: int, most: int, kind: int, first_only: int,
) -> int:  # fmt: skip
    """Returns the number of members. If that is over `room`, the caller tries again."""
    query, point, offsets = local_grids.surrounding(queries, points, query_lengths, lengths, reach, kind == 1)
    cell = local_grids.cells_of(offsets, reach, (x, y, z))
    slot = query * (x * y * z) + cell
    kept = local_grids.firsts(slot) if first_only else torch.arange(len(slot), device=slot.device)
    kept = kept[local_grids.ranks(query[kept]) < most] if most > 0 else kept
    if len(kept) <= room:
        query, point, cell, slot = query[kept], point[kept], cell[kept], slot[kept]
        members[: len(kept)] = torch.stack([point, query, cell], dim=1)
        counts += slot.bincount(minlength=counts.numel()).view_as(counts)
        folded = features.unflatten(1, (-1, width := sums.shape[1] // (x * y * z)))
        # Taking the first point, the original keeps only the last of the groups of channels that it folds.
        sums.view(-1, width).index_add_(0, slot, (folded[:, -1] if first_only else folded.sum(1))[point])
        if with_offsets:
            offset_sums.view(-1, 3).index_add_(0, slot, offsets[kept])
    return len(kept)


def vector_pool_grad_wrapper(gradient: Tensor, counts: Tensor, members: Tensor, total: Tensor) -> None:
    point, query, cell = members.long().T
    shares = gradient.unflatten(1, (counts.shape[1], -1))[query, cell] / counts[query, cell, None].clamp(
        min=1
    )
    total.index_add_(0, point, shares.repeat(1, total.shape[1] // shares.shape[1]))
