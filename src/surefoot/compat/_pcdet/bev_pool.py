"""`bev_pool_ext`."""

from torch import Tensor

from surefoot.ops._groups import repeat_over_runs, sum_runs

__all__ = ["bev_pool_backward", "bev_pool_forward"]


def bev_pool_forward(x: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *grid: int) -> Tensor:
    return sum_runs("bev_pool", x, cells, lengths, starts, [int(side) for side in grid])


def bev_pool_backward(
    gradient: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *_grid: int
) -> Tensor:
    return repeat_over_runs("bev_pool", gradient, cells, lengths, starts)
