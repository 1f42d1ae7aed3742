"""`bev_pool_ext`. Its runs follow one another, so their starts tell their lengths."""

import torch
from torch import Tensor

from surefoot.ops._groups import repeat_over_runs, sum_runs_into_grid

__all__ = ["bev_pool_backward", "bev_pool_forward"]


def bev_pool_forward(x: Tensor, cells: Tensor, _lengths: Tensor, starts: Tensor, *grid: int) -> Tensor:
    """`grid` is `(B, D, H, W)`, and the columns of `cells` are h, w, d and the batch."""
    return sum_runs_into_grid("bev_pool", x, _of_runs(cells, starts), starts, tuple(map(int, grid)))


def bev_pool_backward(
    gradient: Tensor, cells: Tensor, _lengths: Tensor, starts: Tensor, *_grid: int
) -> Tensor:
    return repeat_over_runs(gradient, _of_runs(cells, starts), starts, len(cells))


def _of_runs(cells: Tensor, starts: Tensor) -> Tensor:
    h, w, d, batch = cells[starts].long().unbind(1)
    return torch.stack([batch, d, h, w], 1)
