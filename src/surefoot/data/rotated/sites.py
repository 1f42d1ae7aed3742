"""Sharing an epoch's crops among the images, and among the parts of a large one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.data.rotated.dataset import Sample

_EMPTY_CELLS_A_CROP = 10


class Site(NamedTuple):
    """A crop here shows one of the objects whose rows are `members`. With none, it falls anywhere."""

    sample: Sample
    members: np.ndarray


def plan_sites(samples: Sequence[Sample], window: tuple[float, float]) -> list[Site]:
    """Divide each image into cells no larger than `window` (height, width).

    A cell that holds the centre of an object gets a crop, as a tile would. Ten empty cells get one between
    them, and every image gets at least one.
    """
    sites = []
    for sample in samples:
        size = np.array(sample.size)
        grid = np.ceil(size / window).astype(np.int64)
        row, column = np.clip(sample.polygons.mean(1)[:, ::-1] / size * grid, 0, grid - 1).astype(np.int64).T
        cells = row * grid[1] + column
        order = np.argsort(cells, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(cells[order])) + 1) if len(order) else []
        empty = (math.prod(grid.tolist()) - len(groups) + _EMPTY_CELLS_A_CROP // 2) // _EMPTY_CELLS_A_CROP
        sites += [Site(sample, members) for members in groups]
        sites += [Site(sample, order[:0])] * max(empty, not groups)
    return sites
