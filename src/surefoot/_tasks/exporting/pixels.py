"""The steps from RGB bytes to a network's input, as the tasks take them in `predict`.

They are written out, since their sizes depend on rounding, which tracing would fix at the example's.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from surefoot._tasks.exporting.script import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    Bytes,
    Doubles,
    Floats,
    Integers,
    Integers32,
    op,
    script,
)

_FIXED_POINT = 2048.0  # OpenCV's unit for the weights of a linear resize of bytes.


def normalisation(description: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the offset."""
    scale = 1 / np.array(description["std"], np.float32)
    return scale, -np.array(description["mean"], np.float32) * scale


# For segmenters.


@script
def _interpolated(images: Bytes, scale: Floats, offset: Floats, size: Doubles, antialias: int) -> Floats:
    normalised = op.Transpose(op.Cast(images, to=FLOAT) * scale + offset, perm=[0, 3, 1, 2])
    shape = op.Concat(op.Shape(images, end=1), [3], op.Cast(size, to=INT64), axis=0)
    return op.Resize(
        normalised, None, None, shape, mode="linear", antialias=antialias, exclude_outside=antialias
    )


@script
def stretched(images: Bytes, scale: Floats, offset: Floats, unit: Doubles) -> Floats:
    """To sides that are multiples of `unit`."""
    sides = op.Cast(op.Shape(images, start=1, end=3), to=DOUBLE)
    return _interpolated(images, scale, offset, op.Ceil(sides / unit) * unit, antialias=0)


@script
def fitted(
    images: Bytes, scale: Floats, offset: Floats, unit: Doubles, short: Doubles, long: Doubles
) -> Floats:
    """To a short side of `short`, or a long one of `long`, and then to multiples of `unit`."""
    sides = op.Cast(op.Shape(images, start=1, end=3), to=DOUBLE)
    factor = op.Min(short / op.ReduceMin(sides), long / op.ReduceMax(sides))
    wanted = op.Max(op.Round(sides * factor), 1.0)
    return _interpolated(images, scale, offset, op.Ceil(wanted / unit) * unit, antialias=1)


# For detectors.


@script
def _pad(pixels: Floats, more: Integers, colour: Floats) -> Floats:
    """Below and to the right."""
    return op.Pad(pixels - colour, op.Concat([0, 0, 0], more, [0], axis=0)) + colour


@script
def padded(image: Bytes, scale: Floats, offset: Floats, stride: Integers, colour: Floats) -> Floats:
    """To `(3, rows, stride, columns, stride)`."""
    pixels = _pad(op.Cast(image, to=FLOAT), op.Mod(-op.Shape(image, end=2), stride), colour)
    shape = op.Concat([3], op.Shape(pixels, end=1) / stride, stride, [-1], stride, axis=0)
    return op.Reshape(op.Transpose(pixels * scale + offset, perm=[2, 0, 1]), shape)


@script
def _new_size(pixels: Floats, factor: Doubles) -> tuple[Doubles, Doubles, Doubles]:
    """The height, the width, and the step between samples. OpenCV only copies if the size stays."""
    sides = op.Cast(op.Shape(pixels, end=2), to=DOUBLE)
    wanted = op.Round(sides * factor)
    return (
        wanted[0],
        wanted[1],
        op.Where(op.ReduceMax(op.Abs(wanted - sides), keepdims=0) > 0.0, 1.0 / factor, 1.0),
    )


@script
def _average_rows(pixels: Floats, count: Doubles, step: Doubles) -> Floats:
    """Each new row is the mean of the strip that it covers. The result is transposed."""
    rows = op.Cast(op.Shape(pixels, end=1), to=DOUBLE)
    zero = op.CastLike(0.0, step)
    start = op.Unsqueeze(op.Range(zero, count, 1.0) * step, [1])
    end = op.Min(start + step, rows)
    taps = op.Floor(start) + op.Range(zero, op.Ceil(step) + 1.0, 1.0)
    weights = op.Max(op.Min(end, taps + 1.0) - op.Max(start, taps), zero) / (end - start)
    strips = op.Gather(op.Flatten(pixels, axis=1), op.Cast(op.Min(taps, rows - 1.0), to=INT64))
    means = op.MatMul(op.Unsqueeze(op.Cast(weights, to=FLOAT), [1]), strips)
    return op.Transpose(op.Reshape(means, [0, -1, 3]), perm=[1, 0, 2])


@script
def shrunk(
    image: Bytes, scale: Floats, offset: Floats, stride: Integers, colour: Floats, factor: Doubles
) -> Floats:
    """As by OpenCV's INTER_AREA, and then `padded`."""
    missing = op.Cast(1.0 / factor, to=INT64) + 1 - op.ReduceMin(op.Shape(image, end=2))
    pixels = _pad(op.Cast(image, to=FLOAT), op.Max(missing, [0, 0]), colour)
    height, width, step = _new_size(pixels, factor)
    means = _average_rows(_average_rows(pixels, height, step), width, step)
    # OpenCV rounds halves up when it halves an image, and else to even.
    nudge = op.Cast(op.Abs(step - 2.0) < 1e-9, to=FLOAT) * 0.01
    return padded(op.Round(means + nudge), scale, offset, stride, colour)


@script
def _neighbours(pixels: Integers32, count: Doubles, step: Doubles) -> tuple[Integers32, Integers32]:
    """The row above each new one and the row below, each times its weight."""
    place = op.Cast((op.Range(op.CastLike(0.0, step), count, 1.0) + 0.5) * step - 0.5, to=FLOAT)
    above = op.Cast(op.Floor(place), to=INT64)
    weight = op.Unsqueeze(op.Cast(op.Round((place - op.Floor(place)) * _FIXED_POINT), to=INT32), [1, 2])
    last = op.Shape(pixels, end=1) - 1
    first = op.Gather(pixels, op.Min(op.Max(above, 0), last)) * (op.CastLike(_FIXED_POINT, weight) - weight)
    return first, op.Gather(pixels, op.Min(above + 1, last)) * weight


@script
def enlarged(
    image: Bytes, scale: Floats, offset: Floats, stride: Integers, colour: Floats, factor: Doubles
) -> Floats:
    """As by OpenCV's INTER_LINEAR, with its rounding, and then `padded`."""
    height, width, step = _new_size(image, factor)
    left, right = _neighbours(op.Transpose(op.Cast(image, to=INT32), perm=[1, 0, 2]), width, step)
    upper, lower = _neighbours(op.Transpose((left + right) / 16, perm=[1, 0, 2]), height, step)
    return padded((upper / 65536 + lower / 65536 + 2) / 4, scale, offset, stride, colour)
