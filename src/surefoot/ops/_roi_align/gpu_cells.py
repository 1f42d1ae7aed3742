"""The backward kernel whose programs own cells of the maps.

Each finds the bins that reach its tile and sums them in registers, in the RoIs' order. So it needs no
atomics, no zeroing and no float32 copy, and gives the same bits on every run.
"""

from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._roi_align.gpu_plan import IMAGE, LEVEL, REACH_X, REACH_Y, X, Y, load_grid, sample_at
from surefoot.ops._roi_align.gpu_pyramid import locate_tile, padded, pick, sides

_ROIS_A_SCAN = 128
# A sample reaches cells less than one away. The rest covers rounding.
_MARGIN = tl.constexpr(1.03)


class Tile(NamedTuple):
    rows: int
    columns: int
    channels: int
    warps: int


def gather_cells(
    gradient: Tensor, plan: Tensor, results: list[Tensor], tile: Tile, channels_last: bool
) -> None:
    """Fill the dense `results` from a channels-last `gradient`."""
    count, channels, height, width = gradient.shape
    images = results[0].shape[0]
    tiles = sum(blocks(maps.shape[2], tile.rows) * blocks(maps.shape[3], tile.columns) for maps in results)
    _gather_cells.launch(
        images * tiles * blocks(channels, tile.channels),
        *(plan, gradient, *padded(results), count, images, channels, height, width, *sides(results)),
        LEVELS=len(results),
        CHANNELS_LAST=channels_last,
        CHANNEL_UNIT=gcd(channels, 8),
        WIDTH_UNIT=1 if channels_last or any(maps.shape[3] % 4 for maps in results) else 4,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        CHANNELS=tile.channels,
        SCAN=_ROIS_A_SCAN,
        warps=tile.warps,
    )


@triton.jit
def _samples_within(offset: tl.tensor, reach: tl.tensor, step: tl.tensor, samples: tl.tensor) -> tuple:
    """The start and stop of the samples along one side that lie within `reach` of `offset`."""
    total, density = samples.to(step.dtype), 1 / tl.maximum(step, 1e-6)
    start = tl.ceil((offset - reach) * density + 0.5 * (total - 1))
    stop = tl.floor((offset + reach) * density + 0.5 * (total + 1))
    start, stop = tl.minimum(tl.maximum(start, 0.0), total), tl.minimum(tl.maximum(stop, 0.0), total)
    return start.to(tl.int32), tl.minimum(stop.to(tl.int32), samples)


@triton.jit
def _add_roi(
    sums: tl.tensor, gradient: tl.tensor, has_channel: tl.tensor, channels: tl.tensor, grid: tl.tuple,
    window: tl.tuple, cell_y: tl.tensor, cell_x: tl.tensor, sizes: tl.tuple,
) -> tl.tensor:  # fmt: skip
    cx, cy, cos, sin, step_across, step_down, across, down = grid
    middle_x, middle_y, half_x, half_y = window
    bin_rows, bin_columns, height, width = sizes
    dx, dy = middle_x - cx, middle_y - cy
    reach_across = half_x * tl.abs(cos) + half_y * tl.abs(sin)
    reach_down = half_x * tl.abs(sin) + half_y * tl.abs(cos)
    j_start, j_stop = _samples_within(dx * cos + dy * sin, reach_across, step_across, across * bin_columns)
    i_start, i_stop = _samples_within(dy * cos - dx * sin, reach_down, step_down, down * bin_rows)
    share = 1 / tl.maximum(across.to(cx.dtype) * down.to(cx.dtype), 1.0)
    first_column, bin_row = j_start // tl.maximum(across, 1), i_start // tl.maximum(down, 1)
    while tl.maximum(bin_row * down, i_start) < i_stop:
        bin_column = first_column
        while tl.maximum(bin_column * across, j_start) < j_stop:
            incoming = tl.load(
                gradient + (bin_row * bin_columns + bin_column).to(tl.int64) * channels, has_channel
            )
            weights = tl.zeros(cell_x.shape, cx.dtype)
            i = tl.maximum(bin_row * down, i_start)
            while i < tl.minimum((bin_row + 1) * down, i_stop):
                j = tl.maximum(bin_column * across, j_start)
                while j < tl.minimum((bin_column + 1) * across, j_stop):
                    near, y, x = sample_at(i, j, grid, bin_rows, bin_columns, height, width)
                    vertical = tl.maximum(1 - tl.abs(y - cell_y), 0.0) * tl.where(near, share, 0.0)
                    weights += vertical * tl.maximum(1 - tl.abs(x - cell_x), 0.0)
                    j += 1
                i += 1
            sums += weights * incoming.to(cx.dtype)
            bin_column += 1
        bin_row += 1
    return sums


@Kernel
def _gather_cells(
    plan: tl.tensor, gradient: tl.tensor,
    map0: tl.tensor, map1: tl.tensor, map2: tl.tensor, map3: tl.tensor, map4: tl.tensor, map5: tl.tensor,
    count: tl.int64, images: tl.int64, channels: tl.int64, bin_rows: tl.int32, bin_columns: tl.int32,
    h0: tl.int32, w0: tl.int32, h1: tl.int32, w1: tl.int32, h2: tl.int32, w2: tl.int32,
    h3: tl.int32, w3: tl.int32, h4: tl.int32, w4: tl.int32, h5: tl.int32, w5: tl.int32,
    LEVELS: tl.constexpr, CHANNELS_LAST: tl.constexpr, CHANNEL_UNIT: tl.constexpr, WIDTH_UNIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, SCAN: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = plan.dtype.element_ty
    # Rounding to the units changes nothing, but lets the compiler use vectors.
    channels = channels // CHANNEL_UNIT * CHANNEL_UNIT
    heights, widths = (h0, h1, h2, h3, h4, h5), (w0, w1, w2, w3, w4, w5)
    channel_tiles = tl.cdiv(channels, CHANNELS).to(tl.int32)
    channel = (tl.program_id(0) % channel_tiles).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tile = tl.program_id(0) // channel_tiles
    level, tile = locate_tile(tile, images.to(tl.int32), heights, widths, ROWS, COLUMNS, LEVELS)
    height, width = pick(level, heights, LEVELS), pick(level, widths, LEVELS) // WIDTH_UNIT * WIDTH_UNIT
    strip = tile // tl.cdiv(width, COLUMNS)
    image = strip // tl.cdiv(height, ROWS)
    top, left = strip % tl.cdiv(height, ROWS) * ROWS, tile % tl.cdiv(width, COLUMNS) * COLUMNS
    cell = tl.arange(0, ROWS * COLUMNS)[:, None]
    y, x = top + cell // COLUMNS, left + cell % COLUMNS
    middle_x, middle_y = left.to(real) + (COLUMNS - 1) / 2, top.to(real) + (ROWS - 1) / 2
    half_x, half_y = (COLUMNS - 1) / 2 + _MARGIN, (ROWS - 1) / 2 + _MARGIN

    sums = tl.zeros([ROWS * COLUMNS, CHANNELS], real)
    lane = tl.arange(0, SCAN)
    start = tl.zeros([], tl.int64)
    while start < count:
        rois, listed = plan + start + lane, start + lane < count
        hit = listed & (tl.load(rois + count * IMAGE, listed) == image.to(real))
        if LEVELS > 1:
            hit &= tl.load(rois + count * LEVEL, listed) == level.to(real)
        hit &= (
            tl.abs(tl.load(rois + count * X, listed) - middle_x)
            <= tl.load(rois + count * REACH_X, listed) + half_x
        )
        hit &= (
            tl.abs(tl.load(rois + count * Y, listed) - middle_y)
            <= tl.load(rois + count * REACH_Y, listed) + half_y
        )
        waiting = tl.where(hit, lane, SCAN)
        first = tl.min(waiting)
        while first < SCAN:
            row = start + first
            sums = _add_roi(
                sums, gradient + row * bin_rows * bin_columns * channels + channel, channel < channels,
                channels, load_grid(plan + row, count), (middle_x, middle_y, half_x, half_y),
                y.to(real), x.to(real), (bin_rows, bin_columns, height, width),
            )  # fmt: skip
            first = tl.min(tl.where(waiting > first, waiting, SCAN))
        start += SCAN

    maps = pick(level, (map0, map1, map2, map3, map4, map5), LEVELS)
    if CHANNELS_LAST:
        maps += ((image.to(tl.int64) * height + y) * width + x) * channels + channel
    else:
        maps += ((image.to(tl.int64) * channels + channel) * height + y) * width + x
    tl.store(maps, sums, (y < height) & (x < width) & (channel < channels))
