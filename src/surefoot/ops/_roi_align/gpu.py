"""Rotated RoIAlign on a GPU: which kernels run, with which tiles.

Reads coalesce only along channels. So contiguous maps go through a channels-last copy, unless the RoIs are
so few that the copy would cost more than scattered reads.
"""

import torch
from torch import Tensor

from surefoot._runtime.layout import dense, is_channels_last, memory_format
from surefoot.ops._roi_align import gpu_bins, gpu_cells
from surefoot.ops._roi_align.gpu_direct import pool_directly
from surefoot.ops._roi_align.gpu_plan import make_plan
from surefoot.ops._roi_align.gpu_transpose import to_channels_last

__all__ = ["make_plan", "pool", "pool_backward", "pool_directly"]

# Tiles, by whether the result is channels-last.
_POOL_TILES = {True: gpu_bins.Tile(1, 256, 1), False: gpu_bins.Tile(8, 128, 4)}
_GATHER_TILES = {True: gpu_cells.Tile(4, 4, 256, 1), False: gpu_cells.Tile(1, 8, 256, 1)}
_PLANAR_TILE = gpu_bins.Tile(64, 16, 4)

# A channels-last copy pays from this many samples for each cell of the maps.
_COPY_DENSITY = 0.4


def pool(features: list[Tensor], plan: Tensor, pooled: Tensor, ratio: int) -> None:
    layout = memory_format(features[0])
    pyramid = [maps.contiguous(memory_format=layout) for maps in features]
    channels_last = layout == torch.channels_last
    samples = pooled.numel() * (ratio or 3) ** 2  # The FPN rule gives 7 x 7 bins 2 to 4 cells a side.
    if not channels_last and samples > _COPY_DENSITY * sum(maps.numel() for maps in pyramid):
        pyramid, channels_last = to_channels_last(pyramid), True
    tile = _POOL_TILES[is_channels_last(pooled)] if channels_last else _PLANAR_TILE
    gpu_bins.pool_bins(pyramid, plan, pooled, tile, channels_last)


def pool_backward(gradient: Tensor, plan: Tensor, results: list[Tensor]) -> None:
    gradient, channels_last = dense(gradient), is_channels_last(results[0])
    if not is_channels_last(gradient):
        (gradient,) = to_channels_last([gradient])
    gpu_cells.gather_cells(gradient, plan, results, _GATHER_TILES[channels_last], channels_last)
