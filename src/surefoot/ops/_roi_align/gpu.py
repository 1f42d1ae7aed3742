"""Rotated RoIAlign on a GPU: which kernels run, with which tiles.

Reads and atomics coalesce only along channels. So contiguous maps go through a channels-last copy, unless
the RoIs are so few that the copy would cost more than scattered accesses.
"""

import torch
from torch import Tensor

from surefoot._runtime.layout import dense, is_channels_last, memory_format
from surefoot.ops._roi_align import gpu_bins, gpu_cells
from surefoot.ops._roi_align.gpu_plan import make_plan
from surefoot.ops._roi_align.gpu_transpose import transpose

__all__ = ["make_plan", "pool", "pool_backward"]

# Tiles, by whether the pooled tensor (for bins) or the result (for cells) is channels-last.
_POOL_TILES = {True: gpu_bins.Tile(8, 128, 4), False: gpu_bins.Tile(64, 32, 8)}
_SCATTER_TILES = {True: gpu_bins.Tile(8, 128, 4), False: gpu_bins.Tile(64, 32, 8)}
_GATHER_TILES = {True: gpu_cells.Tile(4, 4, 128, 1), False: gpu_cells.Tile(2, 8, 128, 1)}
_PLANAR_TILE = gpu_bins.Tile(64, 16, 4)

# A channels-last copy pays from this many samples for each cell of the maps.
_POOL_COPY_DENSITY = 0.5
_SCATTER_COPY_DENSITY = 0.1
# Whether backward gathers even when it need not be deterministic, by whether the result is channels-last.
_ALWAYS_GATHER = {True: False, False: False}


def pool(features: list[Tensor], plan: Tensor, pooled: Tensor, ratio: int) -> None:
    layout = memory_format(features[0])
    pyramid = [maps.contiguous(memory_format=layout) for maps in features]
    channels_last = layout == torch.channels_last
    if not channels_last and _is_denser_than(_POOL_COPY_DENSITY, pyramid, pooled, ratio):
        copies = _channels_last_like(pyramid, pooled.dtype)
        transpose(pyramid, copies, to_channels_last=True)
        pyramid, channels_last = copies, True
    tile = _POOL_TILES[is_channels_last(pooled)] if channels_last else _PLANAR_TILE
    gpu_bins.visit_bins(pyramid, plan, pooled, tile, channels_last=channels_last, backward=False)


def pool_backward(gradient: Tensor, plan: Tensor, results: list[Tensor], ratio: int) -> None:
    channels_last = is_channels_last(results[0])
    if _ALWAYS_GATHER[channels_last] or torch.are_deterministic_algorithms_enabled():
        _gather(dense(gradient), plan, results, channels_last)
    else:
        _scatter(dense(gradient), plan, results, channels_last, ratio)


def _gather(gradient: Tensor, plan: Tensor, results: list[Tensor], channels_last: bool) -> None:
    if not is_channels_last(gradient):
        copies = _channels_last_like([gradient], gradient.dtype)
        transpose([gradient], copies, to_channels_last=True)
        gradient = copies[0]
    gpu_cells.gather_cells(gradient, plan, results, _GATHER_TILES[channels_last], channels_last)


def _scatter(gradient: Tensor, plan: Tensor, results: list[Tensor], channels_last: bool, ratio: int) -> None:
    narrow = gradient.dtype != plan.dtype  # Such sums need a float32 copy anyway.
    copied = narrow or (
        not channels_last and _is_denser_than(_SCATTER_COPY_DENSITY, results, gradient, ratio)
    )
    sums = _channels_last_like(results, plan.dtype) if copied else results
    for level in sums:
        level.zero_()
    tile = _SCATTER_TILES[is_channels_last(gradient)] if channels_last or copied else _PLANAR_TILE
    gpu_bins.visit_bins(sums, plan, gradient, tile, channels_last=channels_last or copied, backward=True)
    if copied and channels_last:
        torch._foreach_copy_(results, sums)
    elif copied:
        transpose(sums, results, to_channels_last=False)


def _is_denser_than(samples_a_cell: float, pyramid: list[Tensor], pooled: Tensor, ratio: int) -> bool:
    samples = pooled.numel() * (ratio or 3) ** 2  # The FPN rule gives 7 x 7 bins 2 to 4 cells a side.
    return samples > samples_a_cell * sum(maps.numel() for maps in pyramid)


def _channels_last_like(pyramid: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty_like(maps, dtype=dtype, memory_format=torch.channels_last) for maps in pyramid]
