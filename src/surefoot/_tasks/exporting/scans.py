"""The start of a LiDAR detector's file: from a scan's columns to the network's input, as in `ScanInputs`."""

import math
from typing import Any

import numpy as np

from surefoot._tasks.exporting.checks import scattered_points
from surefoot._tasks.exporting.script import (
    DOUBLE,
    FLOAT,
    INT64,
    Doubles,
    Flags,
    Floats,
    Integers,
    op,
    script,
    where_true,
)
from surefoot._tasks.exporting.tracing import PREFIX, Step
from surefoot.data._io.columns import AXES, COLOURS
from surefoot.data._lidar.scans import INTENSITY, STRAY_FRACTION

ORIGIN = PREFIX + "origin"
_SOMEWHERE = (500_000, 5_000_000, 300)  # on a map
_NAN, _LARGEST = math.nan, float(np.finfo(np.float32).max)


def facts(task: Any) -> dict[str, Any]:
    return {"columns": _columns(task), "origin": task.inputs.origin}


def _columns(task: Any) -> tuple[str, ...]:
    reading = task.inputs.reading
    return reading.columns or (*AXES, *reading.features)


def before(task: Any) -> tuple[Step, str]:
    """The step, and the file's input. Its column after the last is the 0 of a missing intensity."""
    inputs, columns, taken = task.inputs, _columns(task), (*AXES, *task.inputs.reading.features)
    inputs.reading.require_features(columns, "columns=")
    places = np.array([columns.index(name) if name in columns else len(columns) for name in taken])
    is_mended = np.array([name not in (*AXES, INTENSITY) for name in taken])
    constants, outputs = [places, is_mended, inputs.mean, inputs.std], [PREFIX + "input"]
    if not inputs.is_shifted:
        return Step(_from_points, ["points", *constants], outputs), f"float[count, {len(columns)}] points"
    given = f"double[count, {len(columns)}] points"
    if inputs.origin == "centre":
        fractions = np.array([STRAY_FRACTION, 0.5, 1 - STRAY_FRACTION])
        return Step(_about_centre, ["points", *constants, fractions], [*outputs, ORIGIN]), given
    return Step(
        _about, ["points", *constants, np.array(inputs.origin, np.float64)], [*outputs, ORIGIN]
    ), given


def made_up(task: Any, count: int, rng: np.random.Generator) -> np.ndarray:
    """A scan to check the file on."""
    inputs = task.inputs
    points = scattered_points(count, task.settings.point_range, task.description["max_intensity"], rng)
    if inputs.is_shifted:
        points = points + np.append(_SOMEWHERE if inputs.origin == "centre" else inputs.origin, 0.0)
    values = dict(zip((*AXES, INTENSITY), points.T, strict=True))
    for name, mean, std in zip(inputs.reading.features, inputs.mean[3:], inputs.std[3:], strict=True):
        values.setdefault(
            name, rng.integers(0, 256, count) if name in COLOURS else rng.normal(mean, std, count)
        )
    columns = [values.get(name, np.zeros(count)) for name in _columns(task)]
    return np.column_stack(columns).astype(points.dtype)


@script
def _scaled(points: Floats, is_mended: Flags, mean: Floats, std: Floats) -> Floats:
    """An empty scan gets a row of padding, since runtimes refuse empty tensors in many operators."""
    mended = op.Where(is_mended & op.Not(op.Abs(points) <= _LARGEST), 0.0, points)
    missing = op.Cast(op.Shape(points, end=1) < 1, to=INT64)
    padding = op.Expand(_NAN, op.Concat(missing, op.Shape(mean), axis=0))
    return op.Unsqueeze(op.Concat((mended - mean) / std, padding, axis=0), [0])


@script
def _from_points(points: Floats, places: Integers, is_mended: Flags, mean: Floats, std: Floats) -> Floats:
    return _scaled(op.Gather(op.Pad(points, [0, 0, 0, 1]), places, axis=1), is_mended, mean, std)


@script
def _about(
    points: Doubles, places: Integers, is_mended: Flags, mean: Floats, std: Floats, origin: Doubles
) -> tuple[Floats, Doubles]:
    shift = op.Pad(origin, op.Concat([0], op.Shape(places) - 3, axis=0))
    taken = op.Gather(op.Pad(points, [0, 0, 0, 1]), places, axis=1)
    return _scaled(op.Cast(taken - shift, to=FLOAT), is_mended, mean, std), op.Identity(origin)


@script
def _about_centre(
    points: Doubles, places: Integers, is_mended: Flags, mean: Floats, std: Floats, fractions: Doubles
) -> tuple[Floats, Doubles]:
    # A last row of zeros stands in if no other is finite.
    xyz = op.Pad(op.Gather(points, places[:3], axis=1), [0, 0, 1, 0])
    is_finite = (
        op.ReduceSum(op.Cast(op.Abs(op.Cast(xyz, to=FLOAT)) <= _LARGEST, to=INT64), [1], keepdims=0) > 2
    )
    rows = where_true(is_finite)
    count = op.Max(op.Shape(rows) - 1, [1])
    ordered, _order = op.TopK(op.Gather(xyz, op.Slice(rows, [0], count)), count, axis=0, largest=0)
    ends = op.Gather(ordered, op.Cast(fractions * op.Cast(count - 1, to=DOUBLE), to=INT64))
    middle = (op.Gather(ends, 0) + op.Gather(ends, 2)) / 2
    height = op.Gather(ends, 1)
    inputs, origin = _about(points, places, is_mended, mean, std, op.Concat(middle[:2], height[2:], axis=0))
    return inputs, origin
