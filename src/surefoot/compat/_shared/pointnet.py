"""The conventions of PointNet++'s first CUDA port, from which the others descend."""

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, check_tensor
from surefoot.ops._points import buffers
from surefoot.ops._points.conventions import Style

SAMPLE = BALL = Style(local=1, missing=0, repeats=1)
STACKED_BALL = Style(local=1, missing=-1, repeats=1)
THREE_NEAREST = Style(local=1, missing=0, squared=1)


def sample_away_from_origin(op: str, points: Tensor, count: int) -> Tensor:
    """`(B, count)` int32. Points at the origin are padding. Moved onto the first, they are never taken."""
    check_tensor(op, "points", points, ("B", "N", 3), FLOATS)
    points = points.detach()
    points = torch.where(points.square().sum(2, keepdim=True) > 1e-3, points, points[:, :1])
    return buffers.sample(op, points, points.new_empty((len(points), count), dtype=torch.int32), SAMPLE)


def three_nearest(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Squared distances and int32 indices."""
    squares, indices = queries.new_empty(queries.shape), queries.new_empty(queries.shape, dtype=torch.int32)
    buffers.find_nearest("three_nn", queries, points, indices, squares, THREE_NEAREST)
    return squares, indices
