import math

import torch
import torch.nn.functional as F

from surefoot import ops
from surefoot._runtime.arguments import check_devices
from surefoot.ops._coords import reference as coords_reference
from surefoot.ops._sparse_conv import grids, pooling, reference
from surefoot.ops._sparse_conv import sparse_conv as along_map
from surefoot.ops._sparse_conv.maps import Index, Sites
from surefoot.ops._sparse_conv.plan import Epilogue, Window
from tests.ops.tester.spec import Call, OpSpec

LEAST, MOST = -(2**31), 2**31 - 1
EPS = 0.01
TWOS = (2, 2, 2)


def voxels(count, side=4):
    """Distinct, in two samples, around the origin."""
    cells = torch.randperm(2 * side**3)[:count]
    coords = torch.stack(torch.unravel_index(cells, (2, side, side, side)), 1).int()
    return coords - torch.tensor([0, 1, 1, 1], dtype=torch.int32) * (side // 2)


def extremes():
    """Neighbours of these would be each other, if a sum wrapped or a sign leaked into the next field."""
    values = torch.tensor([LEAST, -1, MOST], dtype=torch.int32)
    return torch.cartesian_prod(values[1:], values, values, values)


def repeated():
    coords = voxels(90)
    coords[[70, 40, 80]] = coords[[7, 7, 3]]
    return coords


def sites(fine, features, grid, padding, capacities=()):
    """`padding` adds rows of NaN, at coordinates that real rows have too."""
    check_devices("sparse_conv", features=features, fine=fine)
    if not padding:
        return Sites(Index(fine, "sparse_conv"), grid), features
    coords = torch.cat([fine, fine[:1].expand(padding, 4)])
    index = Index(coords, real=fine.new_full((1,), len(fine)))
    return Sites(index, grid, capacities=capacities), F.pad(features, (0, 0, 0, padding), value=math.nan)


def unpadded(output, real):
    assert real is None or not output[real:].any()
    return output if real is None else output[:real]


def sparse_conv(
    features, weight, fine, window, transposed, grid=None, padding=0, capacities=(), norm=None, residual=None
):
    finest, features = sites(fine, features, grid, padding, capacities)
    kernel_map = finest.kernel_map(Window.of(*window), grid is not None)
    output = along_map(features, weight, kernel_map, transposed, norm and Epilogue(norm, EPS, residual))
    real = (kernel_map.fine if transposed else kernel_map.coarse).real
    return output[:real] if norm else unpadded(output, real)


def defined(features, weight, fine, window, transposed, grid=None, norm=None, residual=None, **_):
    output = reference.sparse_conv(features, weight, fine, Window.of(*window), transposed, grid)
    if not norm:
        return output
    output = F.batch_norm(output, *norm[2:], *norm[:2], eps=EPS)
    return (output if residual is None else output + residual).relu()


def convolution(fine, inputs, outputs, size=(3, 3, 3), stride=(1, 1, 1), transposed=False, more=(), **others):
    window = size, stride, *more
    rows = len(reference.coarse_cells(fine, Window.of(*window), others.get("grid")) if transposed else fine)
    features = torch.randn(rows, inputs, requires_grad=True)
    weight = torch.randn(size[0] * size[1] * size[2], inputs, outputs, requires_grad=True)
    return Call(features, weight, fine, window, transposed, **others)


def in_grid(count, side=4):
    return voxels(count, side) + torch.tensor([0, 1, 1, 1], dtype=torch.int32) * (side // 2)


def regular(count, size, stride, *more, side=4, **others):
    return convolution(
        in_grid(count, side), 2, 3, size, stride, more=more, grid=(2, side, side, side), **others
    )


def sparse_max_pool(features, fine, window, grid, padding=0):
    finest, features = sites(fine, features, grid, padding)
    kernel_map = finest.kernel_map(Window.of(*window), True)
    return unpadded(pooling.sparse_max_pool(features, kernel_map), kernel_map.coarse.real)


def pooled(features, fine, window, grid, padding=0):
    return reference.sparse_max_pool(features, fine, Window.of(*window), grid)


def pool(count, channels, window=(TWOS, TWOS), grid=(2, 4, 4, 4), levels=None, **others):
    """Values that float16 and bfloat16 keep apart, unless there are few `levels`."""
    features = (torch.rand(count, channels).argsort(0) % (levels or 256) - count // 2) / 8
    return Call(features.requires_grad_(), in_grid(count), window, grid, **others)


def to_dense(features, fine, grid, from_above=False, padding=0):
    finest, features = sites(fine, features, grid, padding)
    return grids.to_dense(features, finest.index.coords, finest.index.real, grid, from_above)


def dense(count, channels, grid=(2, 4, 5, 6), **others):
    return Call(torch.randn(count, channels, requires_grad=True), in_grid(count), grid, **others)


def outside():
    coords = in_grid(40)
    coords[[35, 3], [1, 2]] = torch.tensor([-1, 4], dtype=torch.int32)
    return coords


def with_norm(count, outputs, **others):
    norm = [*torch.randn(3, outputs), torch.rand(outputs)]
    call = convolution(voxels(count), 3, outputs, (1, 3, 1), norm=norm, **others)
    return Call(call.args[0].detach(), call.args[1].detach(), *call.args[2:], **call.kwargs)


OUTSIDE = r"coords\[3, 2\] is 4, but must be at least 0 and below 4 \(rows outside: 2\)"
REPEATED = r"coords\[40\] is the same as coords\[7\].*in all: 3"

SPECS = [
    OpSpec(
        ops.coord_lookup,
        coords_reference.coord_lookup,
        samples={
            "typical": lambda: Call(voxels(300, 6), voxels(100)),
            "extremes": lambda: Call(torch.cat([extremes(), extremes() ^ 1]), extremes()),
            "no queries": lambda: Call(voxels(0), voxels(5)),
            "no coordinates": lambda: Call(voxels(5), voxels(0)),
        },
        errors={
            "repeats": (lambda: Call(voxels(3), repeated()), REPEATED),
            "three columns": (lambda: Call(voxels(3), voxels(3)[:, 1:]), r"\(3, 3\).*\(batch, x, y, z\)"),
            "int64": (lambda: Call(voxels(3).long(), voxels(3)), r"queries is torch.int64.*\s.*\.int\(\)"),
        },
    ),
    OpSpec(
        ops.downsample_coords,
        coords_reference.downsample_coords,
        samples={
            "typical": lambda: Call(voxels(200, 7), 2),
            "a stride for each axis": lambda: Call(voxels(100, 7), (3, 1, 2)),
            "repeats": lambda: Call(repeated(), 1),
            "extremes": lambda: Call(extremes(), MOST),
            "no voxels": lambda: Call(voxels(0), 2),
        },
        errors={
            "zero": (lambda: Call(voxels(3), 0), "stride is 0"),
            "two strides": (lambda: Call(voxels(3), (2, 2)), "three for x, y and z"),
            "three columns": (lambda: Call(voxels(3)[:, 1:], 2), r"\(batch, x, y, z\)"),
        },
    ),
    OpSpec(
        sparse_conv,
        defined,
        samples={
            "typical": lambda: convolution(voxels(12, 2), 2, 3, (3, 1, 3)),
            "wide, in two tiles": lambda: convolution(voxels(140, 8), 40, 72, (1, 1, 3)),
            "strided": lambda: convolution(voxels(60), 8, 5, TWOS, TWOS),
            "transposed": lambda: convolution(voxels(30), 5, 8, (3, 2, 1), (2, 3, 2), True),
            "45 offsets": lambda: convolution(voxels(20), 1, 1, (5, 3, 3)),
            "even": lambda: convolution(voxels(20, 3), 3, 2, TWOS),
            "extremes": lambda: convolution(extremes(), 1, 1, (3, 1, 3)),
            "no voxels": lambda: convolution(voxels(0), 2, 3),
            "padded": lambda: convolution(voxels(30), 2, 3, (3, 1, 3), padding=5),
            "padded, strided": lambda: convolution(voxels(30), 2, 3, TWOS, TWOS, padding=5),
            "regular": lambda: regular(12, (3, 3, 1), TWOS, (1, 0, 1)),
            "regular, dilated": lambda: regular(20, (2, 1, 3), (1, 3, 2), (2, 0, 1), (3, 1, 2)),
            "regular, in two blocks": lambda: regular(130, (3, 3, 3), TWOS, side=5),
            "inverse": lambda: regular(12, (3, 1, 2), TWOS, (0, 0, 0), transposed=True),
            "regular, padded": lambda: regular(12, (3, 1, 3), TWOS, padding=5, capacities=[14]),
            "with a norm and a residual": lambda: with_norm(20, 5, residual=torch.randn(20, 5)),
            "with a norm, padded by a tile": lambda: with_norm(70, 72, padding=70),
        },
        errors={
            "repeats": (lambda: convolution(repeated(), 2, 2), REPEATED),
            "outside": (lambda: convolution(outside(), 1, 1, TWOS, TWOS, grid=(2, 4, 4, 4)), OUTSIDE),
            "overflow": (
                lambda: regular(128, TWOS, TWOS, padding=1, capacities=[15]),
                "reaches 16 cells, but its output has room for 15",
            ),
            "channels": (
                lambda: Call(torch.ones(9, 4), *convolution(voxels(9), 3, 2).args[1:]),
                r"features has shape \(9, 4\), but must have shape \(9, 3\)",
            ),
        },
        other_variants=("strided", "regular", "regular, padded"),
    ),
    OpSpec(
        sparse_max_pool,
        pooled,
        samples={
            "typical": lambda: pool(9, 2),
            "overlapping, with ties": lambda: pool(30, 35, ((3, 1, 3), TWOS), levels=3),
            "padded": lambda: pool(9, 2, padding=3),
            "no voxels": lambda: pool(0, 2),
        },
        errors={"small grid": (lambda: pool(0, 2, grid=(2, 4, 1, 4)), r"does not fit a grid of \(4, 1, 4\)")},
    ),
    OpSpec(
        to_dense,
        lambda features, fine, grid, **_: reference.to_dense(features, fine, grid),
        samples={
            "typical": lambda: dense(5, 1, (2, 4, 4, 4)),
            "wide, padded, from above": lambda: dense(40, 70, from_above=True, padding=3),
            "no voxels": lambda: dense(0, 2),
        },
        errors={"outside": (lambda: Call(torch.ones(40, 70), outside(), (2, 4, 4, 4)), OUTSIDE)},
    ),
]
