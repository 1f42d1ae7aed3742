"""Passing a pyramid to one kernel: a parameter for each level, of which the first `LEVELS` are used."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from surefoot.ops._roi_align.plan import MOST_LEVELS


def padded(values: Sequence[Any], filler: Any = None) -> list[Any]:
    return [*values, *[filler] * (MOST_LEVELS - len(values))]


def sides(pyramid: Sequence[Tensor]) -> list[int]:
    """Each level's height and width, in turn."""
    return [side for maps in pyramid for side in maps.shape[2:]] + [0, 0] * (MOST_LEVELS - len(pyramid))


@triton.jit
def pick(level: tl.tensor, choices: tl.tuple, LEVELS: tl.constexpr) -> tl.tensor:
    chosen = choices[0]
    for index in tl.static_range(1, LEVELS):
        chosen = tl.where(level == index, choices[index], chosen)
    return chosen


@triton.jit
def locate_tile(
    tile: tl.tensor, copies: tl.tensor, heights: tl.tuple, widths: tl.tuple,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, LEVELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The level of a tile, and its number there, when each level has `copies` tiled planes."""
    level = 0
    for index in tl.static_range(LEVELS - 1):
        tiles = copies * tl.cdiv(heights[index], ROWS) * tl.cdiv(widths[index], COLUMNS)
        later = (level == index) & (tile >= tiles)
        tile = tl.where(later, tile - tiles, tile)
        level += later.to(tl.int32)
    return level, tile
