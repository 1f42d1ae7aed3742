"""Converters are their own reference, in float64. `test_box_formats.py` holds them to other libraries."""

import torch

from surefoot import ops
from tests.ops.tester.spec import Call, OpSpec


def boxes(*leading, axes=2):
    centres, sides = 20 * torch.randn(*leading, axes), 1 + 9 * torch.rand(*leading, axes)
    return torch.cat([centres, sides, 4 * torch.randn(*leading, 1)], dim=-1).requires_grad_()


def quadrilaterals(count):
    jitter = 0.2 * torch.randn(count, 4, 2)
    return (ops.box_corners(boxes(count).detach()) + jitter).flatten(1).requires_grad_()


def ovals(*leading):
    """Too round for two rectangles to tie, which would leave the gradient undefined."""
    bearings = 0.78 * (torch.arange(8) + 0.5 * torch.rand(*leading, 8))
    return torch.stack([5 * bearings.cos() + bearings.sin(), 2 * bearings.sin()], dim=-1).requires_grad_()


def conversion(source, target, *leading):
    return lambda: Call(boxes(*leading), source, target)


SPECS = [
    OpSpec(
        ops.box_corners,
        ops.box_corners,
        samples={
            "3D": lambda: Call(boxes(2, 3, axes=3)),
            "2D": lambda: Call(boxes(5)),
            "one box": lambda: Call(boxes(axes=3)),
            "no boxes": lambda: Call(boxes(0, axes=3)),
        },
        errors={
            "columns": (lambda: Call(torch.ones(3, 4)), r"boxes is of shape \(3, 4\)"),
            "scalar": (lambda: Call(torch.tensor(1.0)), r"boxes is of shape \(\)"),
            "dtype": (lambda: Call(torch.ones(3, 5).long()), "boxes is torch.int64"),
            "list": (lambda: Call([0.0, 0, 1, 1, 0]), "boxes is list"),
        },
        has_kernel=False,
    ),
    OpSpec(
        ops.polygons_to_boxes,
        ops.polygons_to_boxes,
        samples={
            "vertices": lambda: Call(ovals(2, 3)),
            "flat": lambda: Call(quadrilaterals(5)),
            "one polygon": lambda: Call(torch.randn(30, 2, requires_grad=True)),
            "no polygons": lambda: Call(quadrilaterals(0)),
        },
        errors={
            "columns": (lambda: Call(torch.ones(3, 9)), r"polygons is of shape \(3, 9\)"),
            "no vertices": (lambda: Call(torch.ones(3, 0, 2)), "K at least 1"),
            "no vertex axis": (lambda: Call(torch.ones(2)), r"polygons is of shape \(2,\)"),
        },
        has_kernel=False,
    ),
    OpSpec(
        ops.convert_boxes,
        ops.convert_boxes,
        samples={
            "long edge": conversion("detectron2", "le135", 2, 3),
            "quarter turn": conversion("surefoot", "opencv", 6),
            "to upright": conversion("le90", "xyxy", 6),
            "from upright": lambda: Call(torch.randn(6, 4).sort().values.requires_grad_(), "xyxy", "oc"),
            "one box": conversion("oc", "torchvision"),
            "no boxes": conversion("oc", "le90", 0),
        },
        errors={
            "source": (conversion("le180", "oc", 3), "source is 'le180', but must be one of surefoot, oc"),
            "target": (conversion("oc", None, 3), "target is None"),
            "columns": (conversion("xyxy", "oc", 3), r"must be \(\.\.\., 4\) for xyxy"),
        },
        has_kernel=False,
    ),
]
