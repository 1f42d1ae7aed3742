import math

import torch

from surefoot import ops
from surefoot.ops._points_in_boxes import reference
from tests.ops.tester.spec import Call, OpSpec


def scene(points, boxes, axes=3, extra_columns=0):
    """Overlapping boxes, and points far enough from every face that rounding cannot move them across."""
    angles = 8 * torch.rand(boxes, 1) - 4
    drawn = torch.cat([8 * torch.rand(boxes, axes), 1 + 5 * torch.rand(boxes, axes), angles], dim=1)
    candidates = 8 * torch.rand(2 * points, axes + extra_columns)
    clear = (reference.clearance(candidates, drawn).abs() > 1e-4).all(1)
    return candidates[clear][:points], drawn


def on_faces():
    steps = torch.arange(-1.0, 4.0)
    boxes = torch.tensor([[1.0, 1, 1, 0, 0, 0, 0.3], [1, 1, 1, 2, 4, 0, 0], [1, 1, 1, 2, 2, 2, 0]])
    return Call(torch.cartesian_prod(steps, steps, steps), boxes)


def not_finite():
    values = torch.tensor([0.0, math.nan, math.inf, -math.inf])
    boxes = torch.tensor([[0.0, 0, 0, 3e38, 3e38, 3e38, 0], [0, 0, 0, 1, 1, 1, 0.7]])
    return Call(torch.cartesian_prod(values, values, values, values), boxes)


def with_bad_box(row, column, value, points=5, axes=3):
    cloud, boxes = scene(points, 70, axes)
    boxes[row, column] = value
    boxes[-1, 0] = math.nan  # A later fault must not be the one that is named.
    return Call(cloud, boxes)


SAMPLES = {
    "lidar": lambda: Call(*scene(40, 7, extra_columns=1)),
    "aligned rows": lambda: Call(*scene(35, 72)),
    "many points": lambda: Call(*scene(1100, 3)),
    "many boxes": lambda: Call(*scene(5, 131)),
    "2D": lambda: Call(*scene(40, 9, axes=2)),
    "2D aligned rows": lambda: Call(*scene(20, 8, axes=2)),
    "columns first": lambda: Call(*scene(20, 6)).map(lambda tensor: tensor.T.contiguous().T),
    "tracked": lambda: Call(*(tensor.requires_grad_() for tensor in scene(20, 6))),
    "on faces": on_faces,
    "points that are not finite": not_finite,
    "no points": lambda: Call(*scene(0, 3)),
    "no boxes": lambda: Call(*scene(3, 0)),
    "nothing": lambda: Call(*scene(0, 0)),
}
ERRORS = {
    "nan": (lambda: with_bad_box(66, 2, math.nan), r"boxes\[66, 2\] is nan, but the z of row 66"),
    "infinite yaw": (lambda: with_bad_box(3, 6, -math.inf), r"boxes\[3, 6\] is -inf.*yaw.*finite"),
    "negative side": (lambda: with_bad_box(1, 5, -1.5), r"boxes\[1, 5\] is -1.5.*dz.*0 or more"),
    "2D negative side": (lambda: with_bad_box(4, 2, -2, axes=2), r"boxes\[4, 2\] is -2, but the w of"),
    "no points": (lambda: with_bad_box(0, 3, math.inf, points=0), r"boxes\[0, 3\] is inf"),
    "batched points": (lambda: Call(torch.ones(1, 4, 3), torch.ones(2, 7)), r"points has shape \(1, 4, 3\)"),
    "box columns": (lambda: Call(torch.ones(4, 3), torch.ones(2, 9)), r"boxes is of shape \(2, 9\)"),
    "2D points": (lambda: Call(torch.ones(4, 2), torch.ones(2, 7)), "or wider for 3D boxes"),
    "3D points": (lambda: Call(torch.ones(4, 3), torch.ones(2, 5)), r"pass points\[:, :2\]"),
    "dtype": (lambda: Call(torch.ones(4, 3).long(), torch.ones(2, 7)), "points is torch.int64"),
}

SPECS = [
    OpSpec(
        ops.points_in_boxes,
        reference.points_in_boxes,
        SAMPLES,
        ERRORS,
        other_variants=("aligned rows", "2D", "2D aligned rows"),
    ),
    OpSpec(ops.first_box_of_points, reference.first_box_of_points, SAMPLES, ERRORS, other_variants=("2D",)),
]
