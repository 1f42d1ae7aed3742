"""Sorting points into voxels, and placing pillars on a canvas.

What is dropped has the row -1, so it is scattered into a spare last row, which is then cut off.
"""

from collections.abc import Sequence
from typing import Any

from surefoot._tasks.exporting.script import (
    FLOAT,
    INT32,
    INT64,
    Floats,
    Integers,
    Integers32,
    count_up,
    floats,
    integers,
    least_first,
    op,
    script,
    where_true,
)

_INFINITY = float("inf")


def voxelize(
    points: Floats, size: Sequence[float], low: Sequence[float], high: Sequence[float], shape: Sequence[int],
    slots: int, most: int, columns: int,
) -> tuple[Any, ...]:  # fmt: skip
    voxels, cells, counts, rows = _voxels(points, (size, low, high), shape, slots, 0, most)
    return voxels, op.Slice(cells, [4 - columns], [4], [1]), counts, rows


def padded_voxels(
    points: Floats, size: Sequence[float], low: Sequence[float], high: Sequence[float], shape: Sequence[int],
    slots: int, most: int,
) -> tuple[Any, ...]:  # fmt: skip
    return _voxels(points, (size, low, high), shape, slots, most, most)


def _voxels(
    points: Floats, bounds: Sequence[Sequence[float]], shape: Sequence[int], slots: int, least: int, most: int
) -> tuple[Any, ...]:
    """Each cloud gets from `least` to `most` rows. With no slots, a voxel has no limit on its points."""
    grid = integers(*shape)
    inside, cells = _locate(points, *(op.CastLike(floats(*each), points) for each in bounds), grid)
    order, voxel, slot, firsts, sizes = _group(cells, grid)
    rows, total = _number(firsts, cells, op.Shape(points, end=1), integers(least), integers(most))
    room = integers(slots) if slots else op.Shape(inside)
    kept = _fill_points(
        points, op.Gather(inside, order), op.Gather(rows, voxel), slot, total, integers(slots), room
    )
    return kept[0], *_fill_voxels(rows, total, op.Gather(cells, firsts), op.Min(sizes, room)), kept[1]


def scatter_pillars(
    features: Floats, cells: Integers, clouds: int, height: int, width: int
) -> tuple[Any, Any]:
    cells = op.Pad(op.Cast(cells, to=INT64), [0, 4 - cells.shape[1], 0, 0])
    return _scatter(features, op.Gather(cells, [0, 2, 1], axis=1), integers(clouds, height, width))


@script
def _locate(
    points: Floats, size: Floats, low: Floats, high: Floats, grid: Integers
) -> tuple[Integers, Integers]:
    """Which of all the clouds' points are in range, and their `(cloud, x, y, z)` cells."""
    flat = op.Flatten(points, axis=2)
    places = flat[:, :3]
    good = op.Concat((places >= low) & (places < high), op.Abs(flat) < _INFINITY, axis=1)
    inside = where_true(op.ReduceSum(op.Cast(op.Not(good), to=FLOAT), [1], keepdims=0) < 0.5)
    cells = op.Min(op.Cast((op.Gather(places, inside) - low) / size, to=INT64), grid - 1)
    cloud = op.Unsqueeze(inside / op.Max(op.Shape(points, start=1, end=2), 1), [1])
    return inside, op.Concat(cloud, cells, axis=1)


@script
def _group(cells: Integers, grid: Integers) -> tuple[Integers, Integers, Integers, Integers, Integers]:
    """The points in order of cell, with each one's voxel and slot; each voxel's first point and size."""
    unsorted = ((cells[:, 0] * grid[0] + cells[:, 1]) * grid[1] + cells[:, 2]) * grid[2] + cells[:, 3]
    order = least_first(unsorted)
    keys = op.Gather(unsorted, order)
    is_first = keys > op.Slice(op.Concat([-1], keys, axis=0), [0], [-1])
    starts = where_true(is_first)
    voxel = op.CumSum(op.Cast(is_first, to=INT64), 0) - 1
    ends = op.Concat(starts, op.Shape(keys), axis=0)[1:]
    return order, voxel, count_up(keys) - op.Gather(starts, voxel), op.Gather(order, starts), ends - starts


@script
def _number(
    firsts: Integers, cells: Integers, clouds: Integers, least: Integers, most: Integers
) -> tuple[Integers, Integers]:
    """Each voxel's row, by cloud and then by its first point, and how many rows there are."""
    cloud = op.Gather(cells[:, 0], firsts)
    found = op.ScatterElements(
        op.Expand([0], clouds), cloud, op.Expand([1], op.Shape(cloud)), reduction="add"
    )
    rank = op.ScatterElements(firsts, least_first(firsts), count_up(firsts))
    number = rank - op.Gather(op.CumSum(found, 0, exclusive=1), cloud)
    given = op.Min(op.Max(found, least), most)
    rows = op.Where(number < most, op.Gather(op.CumSum(given, 0, exclusive=1), cloud) + number, -1)
    return rows, op.ReduceSum(given)


@script
def _placed(values: Floats, rows: Integers, total: Integers, otherwise: Integers) -> Floats:
    shape = op.Concat(total + 1, op.Shape(values, start=1), axis=0)
    table = op.ScatterND(op.Expand(op.CastLike(otherwise, values), shape), op.Unsqueeze(rows, [1]), values)
    return op.Slice(table, [0], total)


@script
def _fill_points(
    points: Floats, index: Integers, row: Integers, slot: Integers, total: Integers, slots: Integers,
    room: Integers,
) -> tuple[Floats, Integers]:  # fmt: skip
    flat = op.Flatten(points, axis=2)
    places = op.Where((row >= 0) & (slot < slots), row * slots + slot, -1)
    voxels = _placed(op.Gather(flat, index), places, total * slots, op.Constant(value_int=0))
    rows = _placed(op.Where(slot < room, row, -1), index, op.Shape(flat, end=1), op.Constant(value_int=-1))
    shape = op.Concat(total, slots, op.Shape(flat, start=1), axis=0)
    return op.Reshape(voxels, shape, allowzero=1), op.Reshape(rows, op.Shape(points, end=2), allowzero=1)


@script
def _fill_voxels(
    rows: Integers, total: Integers, cells: Integers, counts: Integers
) -> tuple[Integers32, Integers32]:
    return (
        _placed(op.Cast(cells, to=INT32), rows, total, op.Constant(value_int=-1)),
        _placed(op.Cast(counts, to=INT32), rows, total, op.Constant(value_int=0)),
    )


@script
def _scatter(features: Floats, places: Integers, shape: Integers) -> tuple[Floats, Integers]:
    """The second result is for the gradient alone."""
    off = op.Cast((places < 0) | (places >= shape), to=FLOAT)
    real = where_true(op.ReduceSum(off, [1], keepdims=0) < 0.5)
    canvas = op.Expand(op.CastLike(0.0, features), op.Concat(shape, op.Shape(features, start=1), axis=0))
    return op.ScatterND(canvas, op.Gather(places, real), op.Gather(features, real)), places[:, 0]
