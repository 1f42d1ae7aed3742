"""The spconv stand-in beside the original, on the CPU: outputs, gradients and the voxel generator.

    python -m benchmarks.spconv_agreement KITTI

It needs spconv's CPU build (`pip install spconv`). Each layer's weights travel through its `state_dict`.
"""

import argparse
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import spconv.pytorch as original
import torch
from cumm import tensorview
from spconv.utils import Point2VoxelCPU3d
from torch import Tensor

from benchmarks.measure import Table
from surefoot.compat._spconv import package as ours
from surefoot.compat._spconv import voxels

TOLERANCE, LEAST_SPEED = 1e-5, 0.8
NETWORKS: dict[str, tuple[int, Callable[[Any], list]]] = {
    "Submanifold, kernel 5 with padding 1": (3, lambda sp: [sp.SubMConv3d(4, 6, 5, padding=1)]),
    "Submanifold, dilated": (3, lambda sp: [sp.SubMConv3d(4, 6, (3, 1, 3), stride=2, dilation=2)]),
    "Kernel 1": (3, lambda sp: [sp.SubMConv3d(4, 6, 1), sp.SparseConv3d(6, 3, 1)]),
    "Kernel 1, stride 2": (3, lambda sp: [sp.SparseConv3d(4, 6, 1, 2)]),
    "Strided": (
        3,
        lambda sp: [sp.SparseConv3d(4, 6, 3, 2, (0, 1, 1)), sp.SparseConv3d(6, 3, (3, 1, 1), (2, 1, 1))],
    ),
    "Regular, dilated": (3, lambda sp: [sp.SparseConv3d(4, 6, 3, 1, 1, 2)]),
    "Strided and inverse": (
        3,
        lambda sp: [sp.SparseConv3d(4, 6, 2, 2, indice_key="a"), sp.SparseInverseConv3d(6, 3, 2, "a")],
    ),
    "Transposed": (3, lambda sp: [sp.SparseConvTranspose3d(4, 6, 3, 2, 1)]),
    "Max pooling": (3, lambda sp: [sp.SparseMaxPool3d(3, 2, 1)]),
    "2D": (
        2,
        lambda sp: [
            sp.SubMConv2d(4, 6, 3),
            sp.SparseConv2d(6, 5, 3, 2, 1, indice_key="a"),
            sp.SparseInverseConv2d(5, 3, 3, "a"),
        ],
    ),
}


def results(library: Any, network: Any, features: Tensor, indices: Tensor, shape: list[int]) -> list[Tensor]:
    """Cells are sorted, since their order after a stride is each build's own."""
    output = network(library.SparseConvTensor(features, indices, shape, 2))
    order = np.lexsort(output.indices.numpy().T)
    gradients = torch.autograd.grad(output.features.square().sum(), [features, *network.parameters()])
    return [torch.tensor(output.spatial_shape), output.indices[order], output.features[order], *gradients]


def difference(axes: int, make: Callable[[Any], list], repeats: int) -> float:
    shape = [9, 12, 15][-axes:] if axes == 3 else [31, 40]
    cells = torch.randperm(2 * int(np.prod(shape)))[:400]
    cells = torch.cat([cells, cells[torch.randint(400, (repeats,))]])
    indices = torch.stack(torch.unravel_index(cells, (2, *shape)), 1).int()
    given = torch.randn(len(cells), 4, requires_grad=True), indices, shape
    theirs, own = (library.SparseSequential(*make(library)) for library in (original, ours))
    own.load_state_dict(theirs.state_dict())
    with patch("spconv.pytorch.ops.get_current_stream", int):  # Its backward asks CUDA for one.
        pairs = zip(results(original, theirs, *given), results(ours, own, *given), strict=True)
    return max(((right - actual).abs().max() / right.abs().max()).item() for right, actual in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kitti", type=Path, help="the folder that holds training/")
    points = np.fromfile(parser.parse_args().kitti / "training/velodyne/000010.bin", np.float32).reshape(
        -1, 4
    )
    torch.manual_seed(0)
    table = Table("Layers", "Largest relative difference", "With repeated voxels", hardware="CPU")
    for name, network in NETWORKS.items():
        found = [difference(*network, repeats) for repeats in (0, 100)]
        table.add(name, *(f"{each:.0e}" for each in found), met=max(found) <= TOLERANCE)
    for size, most, slots in ([0.05, 0.05, 0.1], 16000, 5), ([0.16, 0.16, 4], 40000, 32):
        settings = size, [0, -40, -3, 70.4, 40, 1], 4, most, slots
        theirs, own = Point2VoxelCPU3d(*settings), voxels.Point2VoxelCPU3d(*settings)
        works = [
            lambda generator=generator, wrap=wrap: [
                each.numpy() for each in generator.point_to_voxel(wrap(points))
            ]
            for generator, wrap in ((theirs, tensorview.from_numpy), (own, voxels.from_numpy))
        ]
        is_equal = all(map(np.array_equal, works[0](), works[1]()))
        peer, mine = (1000 * min(timeit.repeat(work, number=1, repeat=20)) for work in works)
        cells = "equal" if is_equal else "unequal", f"{mine:.1f} ms, and spconv's {peer:.1f}"
        table.add(f"Voxels of {size}", *cells, met=is_equal and peer / mine >= LEAST_SPEED)
    table.finish()


if __name__ == "__main__":
    torch.set_num_threads(1)  # On more, spconv's CPU build gives other results from call to call.
    main()
