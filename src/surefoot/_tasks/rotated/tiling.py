"""Covering an image with overlapping tiles."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

_SIDE_STEP = 64  # Every new shape costs cuDNN a search, so tiles come in few.


@dataclass(frozen=True)
class Tiling:
    """A grid of tiles of one size. Pairs are (x, y).

    Attributes:
        starts: Where the columns begin, and where the rows do.
        overlap: The fewest pixels that neighbours share.
    """

    starts: tuple[list[int], list[int]]
    sides: tuple[int, int]
    overlap: int

    @property
    def windows(self) -> list[tuple[int, int, int, int]]:
        """Each tile's left, top, right and bottom, row by row."""
        width, height = self.sides
        return [(x, y, x + width, y + height) for y, x in product(self.starts[1], self.starts[0])]


def plan_tiles(height: int, width: int, largest: int | None, overlap: float) -> Tiling:
    """As few tiles as `largest` allows, shrunk until they share little more than `overlap` of it."""
    largest = largest or max(height, width)
    shared = math.ceil(overlap * largest)
    (lefts, wide), (tops, tall) = (_cover(length, largest, shared) for length in (width, height))
    return Tiling((lefts, tops), (wide, tall), shared)


def _cover(length: int, largest: int, shared: int) -> tuple[list[int], int]:
    if length <= largest:
        return [0], length
    count = math.ceil((length - shared) / (largest - shared))
    needed = (length + (count - 1) * shared) / count
    side = min(math.ceil(needed / _SIDE_STEP) * _SIDE_STEP, largest)
    return (np.arange(count) * (length - side) // (count - 1)).tolist(), side
