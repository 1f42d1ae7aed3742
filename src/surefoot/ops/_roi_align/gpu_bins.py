"""The forward kernel, whose programs own bins."""

from math import gcd
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot._runtime.layout import is_channels_last
from surefoot.ops._roi_align.gpu_plan import IMAGE, LEVEL, load_grid, sample_at
from surefoot.ops._roi_align.gpu_pyramid import padded, pick, sides


class Tile(NamedTuple):
    bins: int
    channels: int
    warps: int


def pool_bins(pyramid: list[Tensor], plan: Tensor, pooled: Tensor, tile: Tile, channels_last: bool) -> None:
    """Fill `pooled` from the dense `pyramid`."""
    count, channels, height, width = pooled.shape
    _pool_bins.launch(
        count * blocks(height * width, tile.bins) * blocks(channels, tile.channels),
        *(plan, pooled, *padded(pyramid), count, channels, height, width, *sides(pyramid)),
        LEVELS=len(pyramid),
        MAPS_CHANNELS_LAST=channels_last,
        POOLED_CHANNELS_LAST=is_channels_last(pooled),
        CHANNEL_UNIT=gcd(channels, 8),
        BINS=tile.bins,
        CHANNELS=tile.channels,
        warps=tile.warps,
    )


@Kernel
def _pool_bins(
    plan: tl.tensor, pooled: tl.tensor,
    map0: tl.tensor, map1: tl.tensor, map2: tl.tensor, map3: tl.tensor, map4: tl.tensor, map5: tl.tensor,
    count: tl.int64, channels: tl.int64, bin_rows: tl.int32, bin_columns: tl.int32,
    h0: tl.int32, w0: tl.int32, h1: tl.int32, w1: tl.int32, h2: tl.int32, w2: tl.int32,
    h3: tl.int32, w3: tl.int32, h4: tl.int32, w4: tl.int32, h5: tl.int32, w5: tl.int32,
    LEVELS: tl.constexpr, MAPS_CHANNELS_LAST: tl.constexpr,
    POOLED_CHANNELS_LAST: tl.constexpr, CHANNEL_UNIT: tl.constexpr,
    BINS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    channels = channels // CHANNEL_UNIT * CHANNEL_UNIT  # No change, but the compiler may now use vectors.
    bins = bin_rows * bin_columns
    # Channels vary slowest, so that overlapping RoIs find a slice of the maps still in the L2 cache.
    bin_tiles = tl.cdiv(bins, BINS)
    strip = tl.program_id(0) // bin_tiles
    channel_tile = strip // count.to(tl.int32)
    row = strip - channel_tile * count
    own = (tl.program_id(0) - strip * bin_tiles) * BINS + tl.arange(0, BINS)[:, None]
    channel = channel_tile.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    inside = (own < bins) & (channel < channels)
    if POOLED_CHANNELS_LAST:
        pooled += (row * bins + own) * channels + channel
    else:
        pooled += (row * channels + channel) * bins + own

    grid = load_grid(plan + row, count)
    across, down = grid[6], grid[7]
    level = tl.load(plan + count * LEVEL + row)
    height = pick(level, (h0, h1, h2, h3, h4, h5), LEVELS)
    width = pick(level, (w0, w1, w2, w3, w4, w5), LEVELS)
    area = height.to(tl.int64) * width
    maps = pick(level, (map0, map1, map2, map3, map4, map5), LEVELS)
    maps += tl.load(plan + count * IMAGE + row).to(tl.int64) * area * channels
    if MAPS_CHANNELS_LAST:
        maps, x_stride = maps + channel, channels
    else:
        maps, x_stride = maps + channel * area, 1
    y_stride = width.to(tl.int64) * x_stride

    real: tl.constexpr = plan.dtype.element_ty
    share = 1 / tl.maximum(across.to(real) * down.to(real), 1.0)
    values = tl.zeros([BINS, CHANNELS], real)
    first_i, first_j = own // bin_columns * down, own % bin_columns * across
    i = 0
    while i < down:
        j = 0
        while j < across:
            near, y, x = sample_at(first_i + i, first_j + j, grid, bin_rows, bin_columns, height, width)
            # Clamped again as integers, since float32 rounds the sides of a map past 2^24.
            top, left = tl.minimum(y.to(tl.int32), height - 1), tl.minimum(x.to(tl.int32), width - 1)
            lower, after = y - top.to(real), x - left.to(real)
            corner = maps + (top.to(tl.int64) * y_stride + left.to(tl.int64) * x_stride)
            below, beside = tl.where(top + 1 < height, y_stride, 0), tl.where(left + 1 < width, x_stride, 0)
            for tap in tl.static_range(4):
                weight = (lower if tap // 2 else 1 - lower) * (after if tap % 2 else 1 - after)
                address = corner + (below * (tap // 2) + beside * (tap % 2))
                values += weight * tl.load(address, inside & near, 0.0).to(real)
            j += 1
        i += 1
    tl.store(pooled, values * share, inside)
