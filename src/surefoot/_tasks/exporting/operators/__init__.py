"""Surefoot's operators, and those of torch's that its exporter lacks, in ONNX's standard ones.

Each function takes the arguments of the raw operator that it stands for. A file cannot raise an error, so
none checks values.
"""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir

from surefoot._runtime.declare import NAMESPACE
from surefoot._tasks.exporting import substitutes  # noqa: F401 (It declares an operator, and imports the rest.)
from surefoot._tasks.exporting.operators import boxes, roi_align, voxels
from surefoot._tasks.exporting.script import Floats, Integers, integers, op


def _depthwise_conv(features: Floats, weight: Floats, stride: int, padding: int, dilation: int) -> Floats:
    geometry = {"strides": [stride] * 2, "pads": [padding] * 4, "dilations": [dilation] * 2}
    return op.Conv(features, op.CastLike(weight, features), group=weight.shape[0], **geometry)


def _first_columns(values: Floats, most: Any) -> Floats:
    return op.Slice(values, [0], integers(most), [1])


def _stable_sort(
    self: Floats, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> tuple[Floats, Integers]:
    return op.TopK(self, op.Gather(op.Shape(self), integers(dim)), axis=dim, largest=descending)


def _remainder(self: Floats, other: Any) -> Floats:
    """torch's own takes no free size, as in `index % width`."""
    if isinstance(other, int | float):
        other = op.Constant(value=ir.tensor(other, dtype=self.dtype))
    other = op.CastLike(other, self)
    if self.dtype.is_integer():
        return op.Mod(self, other)
    return op.Sub(self, op.Mul(op.Floor(op.Div(self, other)), other))


def _hypot(self: Floats, other: Floats) -> Floats:
    return op.Sqrt(op.Add(op.Mul(self, self), op.Mul(other, other)))


_OURS: dict[str, Callable[..., Any]] = {
    "box_overlap": boxes.box_overlap,
    "depthwise_conv": _depthwise_conv,
    "first_box_of_points": boxes.first_box_of_points,
    "nms": boxes.nms,
    "nms_mask": boxes.nms_mask,
    "padded_voxels": voxels.padded_voxels,
    "points_in_boxes": boxes.points_in_boxes,
    "roi_align_rotated": roi_align.roi_align_rotated,
    "scatter_pillars": voxels.scatter_pillars,
    "voxelize": voxels.voxelize,
}
TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(getattr(torch.ops, NAMESPACE), name).default: form for name, form in _OURS.items()},
    torch.ops._surefoot_export.first_columns.default: _first_columns,
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.remainder.Scalar: _remainder,
    torch.ops.aten.hypot.default: _hypot,
}
