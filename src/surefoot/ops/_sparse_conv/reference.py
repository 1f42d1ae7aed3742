"""The definition, one offset at a time."""

from itertools import product

import torch
from torch import Tensor

from surefoot.ops._coords import Triple
from surefoot.ops._coords.reference import coord_lookup, downsample_coords


def sparse_conv(
    features: Tensor, weight: Tensor, fine: Tensor, size: Triple, stride: Triple, transposed: bool
) -> Tensor:
    coarse = downsample_coords(fine, stride)[0].long()
    output = features.new_zeros(len(fine if transposed else coarse), weight.shape[2])
    offsets = product(*(range(-((side - 1) // 2), side // 2 + 1) for side in size))
    for matrix, offset in zip(weight, offsets, strict=True):
        rows = coord_lookup(coarse * torch.tensor([1, *stride]) + torch.tensor([0, *offset]), fine)
        (coarse_rows,) = (rows >= 0).nonzero(as_tuple=True)
        read, written = (coarse_rows, rows[coarse_rows]) if transposed else (rows[coarse_rows], coarse_rows)
        output = output.index_add(0, written, features[read] @ matrix)
    return output
