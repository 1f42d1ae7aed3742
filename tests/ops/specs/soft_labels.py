import math

import torch

from surefoot import ops
from surefoot.ops._soft_labels import assign_soft_labels, reference
from tests.ops.tester.spec import Call, OpSpec


def scene(width=5, exponential=True, size=(1, 2), classes=2, count=3, sides=(9, 40)):
    """Objects that overlap. The second image has one, and then padding that must not be read."""
    points, extent = 21 * size[0] * size[1], torch.tensor(size[::-1]) * 32
    logits, raw = torch.randn(2, points, classes), torch.randn(2, points, width) / 2 + (not exponential)
    raw[:, ::7, :2] -= 2
    shapes = torch.empty(2, count, 2).uniform_(*sides)
    boxes = torch.cat([torch.rand(2, count, 2) * extent, shapes, torch.randn(2, count, 1)], 2)
    boxes = boxes if width == 5 else ops.convert_boxes(boxes, "surefoot", "xyxy")
    labels = torch.randint(classes, (2, count))
    boxes[1, 1:], labels[1, 1:] = math.nan, -1
    return Call(logits, raw, boxes, labels, size, exponential)


def with_boxes(*rows):
    call = scene(count=len(rows))
    call.args[2][0] = torch.tensor(rows)
    return call


SPECS = [
    OpSpec(
        assign_soft_labels,
        reference.assign_soft_labels,
        samples={
            "typical": scene,
            "axis-aligned and crowded": lambda: scene(4, False, (1, 3), 17, 6),
            "between the points": lambda: scene(sides=(1, 5)),
            "degenerate": lambda: with_boxes(
                [9, 9, 0, 5, 0], [-3e20, 5, 9, 9, 0], [21, 13, 30, 20, 1], [21, 13, 30, 20, 1]
            ),
        },
        errors={
            "a negative side": (lambda: with_boxes([9, 9, 5, 5, 0], [9, 9, 5, -1, 0]), r"boxes\[0, 1, 3\]"),
            "another grid": (lambda: Call(*scene().args[:4], (2, 2), True), "must have shape"),
        },
        other_variants=("axis-aligned and crowded",),
    )
]
