"""A program makes one tile of a crop, from the parts that reach it."""

import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks

_ROWS, _COLUMNS = 8, 32


def compose(
    pixels: Tensor, parts: Tensor, colours: Tensor, images: Tensor, padding: tuple[float, ...]
) -> None:
    count, height, width, _ = images.shape
    programs = count * blocks(height, _ROWS) * blocks(width, _COLUMNS)
    sizes = len(pixels), parts.shape[1], height, width
    _compose.launch(
        programs, pixels, parts, colours, images, *sizes, *map(int, padding), ROWS=_ROWS, COLUMNS=_COLUMNS
    )


@Kernel
def _compose(
    pixels: tl.tensor, parts: tl.tensor, colours: tl.tensor, images: tl.tensor, length: tl.int64,
    count: tl.int32, height: tl.int32, width: tl.int32, pad_red: tl.int32, pad_green: tl.int32,
    pad_blue: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    across, down = (width + COLUMNS - 1) // COLUMNS, (height + ROWS - 1) // ROWS
    crop, tile = (tl.program_id(0) // (across * down)).to(tl.int64), tl.program_id(0) % (across * down)
    x0, y0, place = tile % across * COLUMNS, tile // across * ROWS, tl.arange(0, ROWS * COLUMNS)
    x, y = x0 + place % COLUMNS, y0 + place // COLUMNS
    red = tl.zeros([ROWS * COLUMNS], tl.float32)
    green = tl.zeros([ROWS * COLUMNS], tl.float32)
    blue = tl.zeros([ROWS * COLUMNS], tl.float32)
    part = 0
    while part < count:
        row = parts + (crop * count + part) * 15
        left, top = tl.load(row).to(tl.int32), tl.load(row + 1).to(tl.int32)
        right, bottom = tl.load(row + 2).to(tl.int32), tl.load(row + 3).to(tl.int32)
        if (left < x0 + COLUMNS) & (right > x0) & (top < y0 + ROWS) & (bottom > y0):
            shown = (x >= left) & (x < right) & (y >= top) & (y < bottom)
            start, taps = tl.load(row + 5).to(tl.int64), tl.load(row + 8).to(tl.int32)
            tall, wide = tl.load(row + 6).to(tl.int32), tl.load(row + 7).to(tl.int32)
            weight = tl.where(shown, tl.load(row + 4).to(tl.float32) / (taps * taps), 0.0)
            tap = 0
            while tap < taps * taps:
                u, v = x - left + (tap % taps + 0.5) / taps, y - top + (tap // taps + 0.5) / taps
                column = tl.load(row + 9).to(tl.float32) * u + tl.load(row + 10).to(tl.float32) * v
                column += (tl.load(row + 11) - 0.5).to(tl.float32)
                line = tl.load(row + 12).to(tl.float32) * u + tl.load(row + 13).to(tl.float32) * v
                line += (tl.load(row + 14) - 0.5).to(tl.float32)
                for corner in tl.static_range(4):
                    i, j = tl.floor(line) + corner // 2, tl.floor(column) + corner % 2
                    share = weight * (1 - tl.abs(line - i)) * (1 - tl.abs(column - j))
                    at = start + (i.to(tl.int64) * wide + j.to(tl.int64)) * 3
                    inside = shown & (i >= 0) & (i < tall) & (j >= 0) & (j < wide)
                    inside &= (at >= 0) & (at + 2 < length)
                    red += share * tl.where(inside, tl.load(pixels + at, inside), pad_red)
                    green += share * tl.where(inside, tl.load(pixels + at + 1, inside), pad_green)
                    blue += share * tl.where(inside, tl.load(pixels + at + 2, inside), pad_blue)
                tap += 1
        part += 1
    for band in tl.static_range(3):
        own = colours + crop * 12 + band * 4
        value = tl.load(own) * red + tl.load(own + 1) * green + tl.load(own + 2) * blue + tl.load(own + 3)
        value = tl.minimum(tl.maximum(value + 0.5, 0.0), 255.0).to(tl.int32)
        tl.store(images + ((crop * height + y) * width + x) * 3 + band, value, (x < width) & (y < height))
