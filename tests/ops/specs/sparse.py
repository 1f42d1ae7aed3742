import math

import torch
import torch.nn.functional as F

from surefoot import ops
from surefoot._runtime.arguments import check_devices
from surefoot.ops._coords import reference as coords_reference
from surefoot.ops._sparse_conv import reference
from surefoot.ops._sparse_conv import sparse_conv as along_map
from surefoot.ops._sparse_conv.maps import Index, Sites
from surefoot.ops._sparse_conv.plan import Epilogue
from tests.ops.tester.spec import Call, OpSpec

LEAST, MOST = -(2**31), 2**31 - 1
EPS = 0.01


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


def sparse_conv(features, weight, fine, size, stride, transposed, padding=0, norm=None, residual=None):
    """`padding` adds rows of NaN, at coordinates that real rows have too."""
    check_devices("sparse_conv", features=features, fine=fine)
    epilogue = norm and Epilogue(norm, EPS, residual)
    if not padding:
        kernel_map = Sites(Index(fine, "sparse_conv")).kernel_map(size, stride)
        return along_map(features, weight, kernel_map, transposed, epilogue)
    coords = torch.cat([fine, fine[:1].expand(padding, 4)])
    kernel_map = Sites(Index(coords, real=fine.new_full((1,), len(fine)))).kernel_map(size, stride)
    features = F.pad(features, (0, 0, 0, len(coords) - len(features)), value=math.nan)
    output = along_map(features, weight, kernel_map, transposed, epilogue)
    real = (kernel_map.fine if transposed else kernel_map.coarse).real
    assert epilogue or not output[real:].any()
    return output[:real]


def defined(*arguments, padding=0, norm=None, residual=None):
    output = reference.sparse_conv(*arguments)
    if not norm:
        return output
    output = F.batch_norm(output, *norm[2:], *norm[:2], eps=EPS)
    return (output if residual is None else output + residual).relu()


def convolution(fine, inputs, outputs, size=(3, 3, 3), stride=(1, 1, 1), transposed=False, **others):
    rows = len(coords_reference.downsample_coords(fine, stride)[0] if transposed else fine)
    features = torch.randn(rows, inputs, requires_grad=True)
    weight = torch.randn(size[0] * size[1] * size[2], inputs, outputs, requires_grad=True)
    return Call(features, weight, fine, size, stride, transposed, **others)


def with_norm(count, outputs, **others):
    norm = [*torch.randn(3, outputs), torch.rand(outputs)]
    call = convolution(voxels(count), 3, outputs, (1, 3, 1), norm=norm, **others)
    return Call(call.args[0].detach(), call.args[1].detach(), *call.args[2:], **call.kwargs)


TWOS = (2, 2, 2)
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
            "with a norm and a residual": lambda: with_norm(20, 5, residual=torch.randn(20, 5)),
            "with a norm, padded by a tile": lambda: with_norm(70, 72, padding=70),
        },
        errors={
            "repeats": (lambda: convolution(repeated(), 2, 2), REPEATED),
            "channels": (
                lambda: Call(torch.ones(9, 4), *convolution(voxels(9), 3, 2).args[1:]),
                r"features has shape \(9, 4\), but must have shape \(9, 3\)",
            ),
        },
        other_variants=("strided",),
    ),
]
