"""The grid that points are sorted into, and the checks of the arguments that describe it."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from surefoot._runtime.arguments import bad_argument

_LARGEST = 1e30  # Differences and quotients must stay finite in float32.
_SLIVER = 1e-3  # Of a cell. Less than this left over at the range's end is rounding, not one more cell.
_MOST_CELLS_A_SIDE = 2**31 - 1
_MOST_CELLS = 2**63 - 1


class Grid(NamedTuple):
    """Each field is `(x, y, z)`. `shape` counts the cells, of which the last may be cut short by `high`."""

    size: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    shape: Sequence[int]

    @property
    def cell_count(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]


def checked_range(op: str, point_range: Any) -> list[float]:
    layout = "(x_min, y_min, z_min, x_max, y_max, z_max)"
    bounds = checked_numbers(op, "point_range", point_range, (6,), f"six finite numbers, {layout}")
    for axis, name in enumerate("xyz"):
        if bounds[axis] >= bounds[axis + 3]:
            allowed, hint = f"a range with {name}_min below {name}_max", f"The order is {layout}."
            raise bad_argument(op, "point_range", tuple(bounds), allowed, hint)
    return bounds


def checked_grid(op: str, voxel_size: Any, point_range: Any, clouds: int = 1) -> Grid:
    bounds = checked_range(op, point_range)
    sides = voxel_size.tolist() if hasattr(voxel_size, "tolist") else voxel_size
    allowed = "one positive number, or three for (x, y, z)"
    size = checked_numbers(op, "voxel_size", [sides] * 3 if isinstance(sides, Real) else sides, (3,), allowed)
    if min(size) < 1 / _LARGEST:
        raise bad_argument(op, "voxel_size", sides, allowed)
    low, high = bounds[:3], bounds[3:]
    shape = [max(math.ceil((high[axis] - low[axis]) / size[axis] - _SLIVER), 1) for axis in range(3)]
    grid = Grid(size, low, high, shape)
    if max(shape) > _MOST_CELLS_A_SIDE or grid.cell_count * max(clouds, 1) > _MOST_CELLS:
        allowed = "large enough for fewer than 2^31 cells a side, and 2^63 in the batch"
        hint = f"The grid would be {shape[0]:,} x {shape[1]:,} x {shape[2]:,}. Are both in the same unit?"
        raise bad_argument(op, "voxel_size", sides, allowed, hint)
    return grid


def checked_numbers(op: str, name: str, given: Any, lengths: tuple[int, ...], allowed: str) -> list[float]:
    """Finite floats, from a sequence, an array or a tensor."""
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, Sequence) and len(values) in lengths:
        numbers = [float(value) for value in values if isinstance(value, Real)]
        if len(numbers) == len(values) and all(abs(number) <= _LARGEST for number in numbers):
            return numbers
    raise bad_argument(op, name, repr(values), allowed)
