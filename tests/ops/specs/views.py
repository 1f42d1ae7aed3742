import math

import torch

from surefoot import ops
from surefoot.ops._neighbourhoods import reference as neighbourhoods
from surefoot.ops._visibility import reference as visibility
from tests.ops.tester.spec import Call, OpSpec

SIZE = (12, 18)
PINHOLE = (9.0, 8.0, 8.7, 5.4)
FISHEYE = (20.0, 18.0, 8.7, 5.4, 2.2, 0.02, 1.6)


def poses(count):
    skew = 0.3 * torch.randn(count, 3, 3)
    return torch.cat([torch.linalg.matrix_exp(skew - skew.mT), 0.3 * torch.randn(count, 3, 1)], dim=2)


def scene(points, cameras, lens=PINHOLE, **options):
    cloud = torch.randn(points, 3) + torch.tensor([0, 0, 1.5])
    intrinsics = torch.tensor(lens).repeat(cameras, 1) if lens else None
    return Call(cloud, poses(cameras), intrinsics, SIZE, **{"voxel_size": 0.4} | options)


def awkward(lens):
    """Twins, the camera's own place and axes, a splat that fills the image, NaN and infinity."""
    call = scene(4, 1, lens, voxel_size=0.1)
    odd = torch.tensor([[0, 0, 0], [math.nan, 0, 1], [0, 0, math.inf], [-0.01, 0, -0.01], [0, 0, -1e-3]])
    cloud = torch.cat([call.args[0], call.args[0], 3 * torch.eye(3), odd])
    return Call(cloud, torch.eye(4)[None], *call.args[2:], **call.kwargs)


def changed(position, change):
    call = scene(3, 2)
    return Call(*call.args[:position], change(call.args[position]), *call.args[position + 1 :])


def with_value(value):
    return lambda tensor: tensor.index_fill(-1, torch.tensor([2]), value)


VISIBILITY = OpSpec(
    ops.visible_points,
    visibility.visible_points,
    {
        "pinhole": lambda: scene(12, 2),
        "fisheye": lambda: scene(40, 1, FISHEYE),
        "panorama": lambda: scene(40, 1, None),
        "mask and ranges": lambda: scene(70, 1, mask=torch.rand(SIZE) < 0.7, min_range=1, max_range=2.5),
        "awkward": lambda: awkward(PINHOLE),
        "awkward panorama": lambda: awkward(None),
        "no points": lambda: scene(0, 2),
        "no cameras": lambda: scene(3, 0),
    },
    {
        "pose": (lambda: changed(1, with_value(math.nan)), r"to_world\[0, 0, 2\] is nan"),
        "lens": (lambda: changed(2, with_value(math.inf)), r"intrinsics\[0, 2\] is inf"),
        "homogeneous": (lambda: changed(0, lambda _: torch.ones(3, 4)), r"points has shape \(3, 4\)"),
        "pose rows": (lambda: changed(1, lambda pose: pose[:, :2]), r"\(M, 3, 4\) or \(M, 4, 4\)"),
        "lens columns": (lambda: changed(2, lambda lens: lens[:, :3]), "for fisheyes"),
        "size": (lambda: changed(3, lambda _: (0, 4)), r"size\[0\] is 0"),
        "mask": (lambda: scene(3, 1, mask=torch.ones(18, 12).bool()), r"must have shape \(12, 18\)"),
        "voxel": (lambda: scene(3, 1, voxel_size=0), "voxel_size is 0"),
        "ranges": (lambda: scene(3, 1, min_range=30), "max_range is 20.0, but must be .* above 30"),
    },
    other_variants=("fisheye", "panorama"),
)
NEIGHBOURHOODS = OpSpec(
    ops.neighbourhood_features,
    neighbourhoods.neighbourhood_features,
    {
        "few": lambda: Call(torch.randn(7, 3), 4),
        "fewer than asked": lambda: Call(torch.randn(6, 3)),
        "far from the origin": lambda: Call(torch.randn(8, 3, dtype=torch.float64) + 4000, 5),
        "no points": lambda: Call(torch.randn(0, 3)),
    },
    {
        "nan": (lambda: Call(with_value(math.nan)(torch.ones(4, 3))), r"points\[0, 2\] is nan"),
        "huge": (lambda: Call(with_value(1e35)(torch.ones(4, 3))), r"between -1e\+30 and 1e\+30"),
        "columns": (lambda: Call(torch.ones(4, 2)), r"points has shape \(4, 2\)"),
        "none": (lambda: Call(torch.ones(4, 3), 0), "neighbours is 0"),
        "too many": (lambda: Call(torch.ones(4, 3), 256), "at most 255"),
    },
)
SPECS = [VISIBILITY, NEIGHBOURHOODS]
