import math

import torch

from surefoot import ops
from surefoot.ops._pillar_scatter import reference as scatter_reference
from surefoot.ops._voxels import reference
from tests.ops.tester.spec import Call, OpSpec

# Powers of two, so that the float64 reference rounds as float32 does. test_voxels.py has the other sizes.
SIZE, RANGE = (0.5, 1.0, 2.0), (-1, -2, -2, 2, 2, 2)


def cloud(*shape, width=4):
    """A third of these lie outside RANGE."""
    return torch.randint(-150, 150, (*shape, width)) / 64 + torch.eye(width)[0] / 2


def padded_batch():
    points = cloud(3, 110)
    points[0, 70:] = points[1] = math.nan
    return points


def edges():
    values = torch.tensor([-2.0, 2.0, 0.0, math.nan, math.inf, -math.inf])
    return torch.cartesian_prod(values / 2, values, values, values[2:])


def listed():
    return [cloud(count) for count in (90, 0, 200, 1)]


def voxelizing(points, *limits, size=SIZE, bounds=RANGE):
    return Call(points, size, bounds, *limits)


VOXEL_SAMPLES = {
    "both limits bind": lambda: voxelizing(cloud(300), 4, 30),
    "no limit binds": lambda: voxelizing(cloud(100, width=3), 9, 10**12),
    "dynamic": lambda: voxelizing(cloud(100)),
    "dynamic with few voxels": lambda: voxelizing(padded_batch(), None, 5),
    "dynamic list": lambda: voxelizing(listed()),
    "padded batch": lambda: voxelizing(padded_batch(), 2, 25),
    "list": lambda: voxelizing(listed(), 3, 20),
    "list of one": lambda: voxelizing([cloud(20, width=7)], 3),
    "one voxel": lambda: voxelizing(cloud(513), 600, 1, size=8, bounds=(-4, -4, -4, 4, 4, 4)),
    "short last cells": lambda: voxelizing(cloud(200), 3, bounds=(-1, -2, -2, 1.75, 1.25, 0.5)),
    "huge grid": lambda: voxelizing(cloud(2, 40), 2, size=2**-10, bounds=(*[-(2**9)] * 3, *[2**9] * 3)),
    "edges and values that are not finite": lambda: voxelizing(edges(), 2),
    "tracked": lambda: voxelizing(cloud(9).requires_grad_(), 2),
    "all outside": lambda: voxelizing(cloud(2, 9) + 10, 2, 5),
    "all outside, dynamic": lambda: voxelizing(cloud(9) + 10),
    "no points": lambda: voxelizing(cloud(0), 2, 5),
    "no clouds": lambda: voxelizing(cloud(0, 5), 2, 5),
}
VOXEL_ERRORS = {
    "flat": (lambda: voxelizing(torch.ones(8)), r"points has shape \(8,\), but must have shape \(P, C\)"),
    "2D": (lambda: voxelizing(torch.ones(8, 2)), "points is 2 wide"),
    "array": (lambda: voxelizing(torch.ones(8, 3).numpy()), "points is ndarray, but must be a tensor"),
    "integers": (lambda: voxelizing(torch.ones(8, 3).long()), "points is torch.int64"),
    "empty list": (lambda: voxelizing([]), "an empty list"),
    "mixed widths": (lambda: voxelizing([cloud(2), cloud(2, width=5)]), r"points\[1\] has shape \(2, 5\)"),
    "mixed dtypes": (lambda: voxelizing([cloud(2), cloud(2).double()]), r"points\[1\] is torch.float64"),
    "two sizes": (lambda: voxelizing(cloud(2), size=(1, 1)), r"voxel_size is \(1, 1\)"),
    "no size": (lambda: voxelizing(cloud(2), size=(1, 0, 1)), "voxel_size is .*positive"),
    "nan size": (lambda: voxelizing(cloud(2), size=(1, math.nan, 1)), r"voxel_size is \(1, nan, 1\)"),
    "tiny size": (lambda: voxelizing(cloud(2), size=1e-7), "2\\^63 in the batch\n.*30,000,000 x"),
    "endless": (lambda: voxelizing(cloud(2), bounds=(0, 0, 0, 1, 1, math.inf)), "six finite numbers"),
    "range by axis": (lambda: voxelizing(cloud(2), bounds=(0, 70, -40, 40, -3, 1)), "y_min below y_max"),
    "mmcv's -1": (lambda: voxelizing(cloud(2), -1, -1), "max_points is -1.*None for no limit"),
    "fraction": (lambda: voxelizing(cloud(2), 3, 2.5), "max_voxels is 2.5"),
}


def pillars(count, channels=3, clouds=2, size=(4, 5)):
    places = torch.randperm(clouds * size[0] * size[1])[:count]
    index, y, x = torch.unravel_index(places, (clouds, *size))
    cells = torch.stack([index, x, y, 0 * x], 1).int()
    return torch.randn(count, channels, requires_grad=True), cells, size, clouds


def one_cloud():
    features, cells, size, _ = pillars(9, clouds=1)
    cells[4] = -1
    return Call(features, cells[:, 1:].long(), size)


def with_padding():
    features, cells, *shape = pillars(150, 70, size=(9, 11))
    cells[::3] = -1
    return Call(features, cells, *shape)


def with_bad_cell(row, column, value, columns=4):
    features, cells, *shape = pillars(140, clouds=1, size=(12, 13))
    cells = cells.long()[:, -columns:]
    cells[row, column] = value if column != slice(None) else cells[value].clone()
    cells[-1, 1] = -7  # A later fault must not be the one that is named.
    return Call(features, cells, *shape)


SCATTER_SAMPLES = {
    "batch": lambda: Call(*pillars(7)),
    "one cloud": one_cloud,
    "padding and many channels": with_padding,
    "full": lambda: Call(*pillars(40)),
    "no pillars": lambda: Call(*pillars(0)),
    "no channels": lambda: Call(*pillars(3, 0)),
    "no clouds": lambda: Call(torch.ones(2, 3, requires_grad=True), torch.full((2, 4), -1), (2, 2), 0),
}
SCATTER_ERRORS = {
    "cloud": (lambda: with_bad_cell(130, 0, 1), r"cells\[130, 0\] is 1.*cloud.*below 1\n.*batch_size"),
    "x": (lambda: with_bad_cell(3, 1, 13), r"cells\[3, 1\] is 13, but a pillar's x .* below 13"),
    "negative y": (lambda: with_bad_cell(0, 1, -1, columns=3), r"cells\[0, 1\] is -1, but a pillar's y"),
    "past 32 bits": (lambda: with_bad_cell(5, 2, 2**32), r"cells\[5, 2\] is 4294967296"),
    "clash": (lambda: with_bad_cell(133, slice(None), 2), r"cells\[133\] is in the same place as cells\[2\]"),
    "rows": (lambda: Call(torch.ones(2, 3), torch.ones(3, 4).int(), (2, 2)), r"cells has shape \(3, 4\)"),
    "columns": (
        lambda: Call(torch.ones(2, 3), torch.ones(2, 2).int(), (2, 2)),
        r"cells is of shape \(2, 2\)",
    ),
    "size": (lambda: Call(*pillars(2)[:2], (4, 5, 1)), r"size is \(4, 5, 1\), but must be \(height, width\)"),
    "batch size": (lambda: Call(*pillars(2)[:3], 2.0), "batch_size is 2.0"),
    "no room": (lambda: Call(torch.ones(1, 3), torch.zeros(1, 3).int(), (2, 2), 0), "batch_size is 0"),
}

SPECS = [
    OpSpec(
        ops.voxelize,
        reference.voxelize,
        VOXEL_SAMPLES,
        VOXEL_ERRORS,
        other_variants=("dynamic", "huge grid"),
        tolerances=dict.fromkeys((torch.float64, torch.float32, torch.float16, torch.bfloat16), 0.0),
    ),
    OpSpec(
        ops.voxelize_padded,
        reference.voxelize_padded,
        samples={
            "typical": lambda: voxelizing(padded_batch(), 2, 30),
            "list": lambda: voxelizing(listed(), 3, 20),
            "no points": lambda: voxelizing(cloud(2, 0), 2, 5),
        },
        errors={
            "one cloud": (lambda: voxelizing(cloud(9), 2, 5), r"must have shape \(B, P, C\)"),
            "no limit": (lambda: voxelizing(cloud(1, 9), 2, None), "max_voxels is None"),
            "too many": (lambda: voxelizing(cloud(2, 9), 2, 2**30), "as many voxels in the batch"),
        },
        tolerances=dict.fromkeys((torch.float64, torch.float32, torch.float16, torch.bfloat16), 0.0),
    ),
    OpSpec(
        ops.scatter_pillars,
        scatter_reference.scatter_pillars,
        SCATTER_SAMPLES,
        SCATTER_ERRORS,
        other_variants=("one cloud",),
    ),
]
