"""Rotated RoIAlign. Each bin is a weighted sum of rows of one table, which holds the cells of all levels."""

from collections.abc import Sequence
from typing import Any

import onnxscript

from surefoot._tasks.exporting.script import FLOAT, INT64, Floats, Integers, floats, integers, op, script

_ROIS_AT_ONCE = 16  # The rows that 2000 would gather take 1.6 GB.
_Index: Any = onnxscript.INT64  # Scalars, as a loop must declare.
_Flag: Any = onnxscript.BOOL


def roi_align_rotated(
    features: Sequence[Floats], rois: Floats, levels: Integers | None, height: int, width: int,
    scales: Sequence[float], ratio: int, aligned: bool, canonical_cells: float,
) -> tuple[Floats, Any]:  # fmt: skip
    """The second result is the plan, which only the gradient reads."""
    rois = op.Cast(rois, to=FLOAT)
    if levels is None:
        levels = _levels_by_area(rois, floats(-1, *((canonical_cells / scale) ** 2 for scale in scales[1:])))
    rows = [op.Flatten(op.Transpose(maps, perm=[0, 2, 3, 1]), axis=3) for maps in features]
    shapes = op.Concat(*(op.Unsqueeze(op.Shape(maps), [0]) for maps in features), axis=0)
    shift, least = (0.5, 0) if aligned else (0, 1)
    plan, firsts = _plan(
        rois, op.Cast(levels, to=INT64), shapes, floats(*scales), floats(shift), floats(least)
    )
    # With no fixed ratio, each RoI has its own number of samples.
    at_once = integers(_ROIS_AT_ONCE if ratio else 1)
    cells = op.Cast(op.Concat(*rows, axis=0), to=FLOAT)
    pooled = _pool(cells, plan, firsts, integers(height, width), floats(ratio), at_once)
    return op.Transpose(op.CastLike(pooled, features[0]), perm=[0, 3, 1, 2]), op.Identity(plan)


@script
def _levels_by_area(rois: Floats, least_areas: Floats) -> Integers:
    too_small = rois[:, 3:4] * rois[:, 4:5] < least_areas
    return op.ReduceSum(op.Cast(op.Not(too_small), to=INT64), [1], keepdims=0) - 1


@script
def _plan(
    rois: Floats, levels: Integers, shapes: Integers, scales: Floats, shift: Floats, least: Floats
) -> tuple[Floats, Integers]:
    """Each RoI's centre, sides and angle on its map, and that map's size; and the map's first row."""
    cells = shapes[:, 2] * shapes[:, 3]
    before = op.CumSum(shapes[:, 0] * cells, 0, exclusive=1)
    firsts = op.Gather(before, levels) + op.Cast(rois[:, 0], to=INT64) * op.Gather(cells, levels)
    scale = op.Unsqueeze(op.Gather(scales, levels), [1])
    size = op.Cast(op.Gather(shapes[:, 2:], levels), to=FLOAT)
    sides = op.Max(rois[:, 3:5] * scale, least)
    return op.Concat(rois[:, 1:3] * scale - shift, sides, rois[:, 5:], size, axis=1), firsts


@script
def _offsets(side: Floats, bins: Integers, ratio: Floats) -> tuple[Floats, Floats]:
    """`(bins, samples)` distances from the centre, in sides, and the weight of each sample."""
    wanted = op.Where(ratio > 0.0, ratio, op.Ceil(op.ReduceMax(side, keepdims=0) / op.Cast(bins, to=FLOAT)))
    samples = op.Where(wanted > 1.0, wanted, 1.0)
    total = op.Squeeze(samples * op.Cast(bins, to=FLOAT))
    offsets = (op.Range(0.0, total, 1.0) + 0.5) / total - 0.5
    return op.Reshape(offsets, op.Concat(bins, [-1], axis=0)), op.Min(wanted, 1.0) / samples


@script
def _taps(positions: Floats, cells: Floats) -> tuple[Integers, Floats]:
    """The two cells around each position, on a new last axis, and their weights."""
    near = (positions >= -1.0) & (positions <= cells)
    place = op.Where(near, op.Min(op.Relu(positions), cells - 1.0), 0.0)
    low = op.Floor(place)
    both = op.Concat(op.Unsqueeze(low, [-1]), op.Unsqueeze(op.Min(low + 1.0, cells - 1.0), [-1]), axis=-1)
    beyond = op.Unsqueeze(place - low, [-1])
    return op.Cast(both, to=INT64), op.Concat(
        op.Unsqueeze(op.Cast(near, to=FLOAT), [-1]) - beyond, beyond, axis=-1
    )


@script
def _pool_some(cells: Floats, plan: Floats, firsts: Integers, bins: Integers, ratio: Floats) -> Floats:
    """Axes are the RoI, the bin's row and column, and the sample's row and column."""
    x, y, w, h, angle, height, width = op.Split(op.Unsqueeze(plan, [2, 3, 4]), axis=1, num_outputs=7)
    down, weight_down = _offsets(h, bins[:1], ratio)
    across, weight_across = _offsets(w, bins[1:], ratio)
    u = op.Unsqueeze(across, [0, 2]) * w
    v = op.Unsqueeze(down, [1, 3]) * h
    columns, by_column = _taps(x + u * op.Cos(angle) - v * op.Sin(angle), width)
    rows, by_row = _taps(y + u * op.Sin(angle) + v * op.Cos(angle), height)
    starts = op.Unsqueeze(firsts, [1, 2, 3, 4, 5]) + rows * op.Unsqueeze(op.Cast(width, to=INT64), [-1])
    index = op.Flatten(op.Unsqueeze(starts, [-1]) + op.Unsqueeze(columns, [-2]), axis=3)
    weights = op.Unsqueeze(by_row * (weight_down * weight_across), [-1]) * op.Unsqueeze(by_column, [-2])
    return op.MatMul(op.Unsqueeze(op.Flatten(weights, axis=3), [1]), op.Gather(cells, index))


@script
def _pool(
    cells: Floats, plan: Floats, firsts: Integers, bins: Integers, ratio: Floats, at_once: Integers
) -> Floats:
    """`(K, height, width, C)`."""
    count = op.Shape(firsts)
    rounds = op.Max((count + at_once - 1) / at_once, [1])
    pads = op.Concat([0], rounds * at_once - count, axis=0)
    plans = op.Reshape(op.Pad(plan, pads, 1.0, [0]), op.Concat(rounds, at_once, [7], axis=0))
    starts = op.Reshape(op.Pad(firsts, pads), op.Concat(rounds, at_once, axis=0))

    @onnxscript.graph()  # ONNX Script would take a return type here for that of the outer function.
    def one_round(index: _Index, going: _Flag):  # type: ignore[no-untyped-def]
        some = _pool_some(cells, op.Gather(plans, index), op.Gather(starts, index), bins, ratio)
        return op.Identity(going), some

    pooled = op.Loop(op.Squeeze(rounds), op.Squeeze(rounds > 0), body=one_round)
    return op.Slice(op.Reshape(pooled, op.Concat([-1], bins, op.Shape(cells, start=1), axis=0)), [0], count)
