"""Voxels that are given more than once, with the results of spconv's CPU build. Its GPU build races."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.ops._coords import downsample_coords
from surefoot.ops._sparse_conv import sparse_conv
from surefoot.ops._sparse_conv.maps import Index, KernelMap


class Repeats(NamedTuple):
    """Each row's distinct voxel, and each of those's first row."""

    parents: Tensor
    firsts: Tensor

    def summed(self, features: Tensor) -> Tensor:
        return features.new_zeros((len(self.firsts), features.shape[1])).index_add(0, self.parents, features)

    def greatest(self, features: Tensor) -> Tensor:
        least = features.new_full((len(self.firsts), features.shape[1]), -torch.inf)
        return least.scatter_reduce(0, self.parents[:, None].expand_as(features), features, "amax")

    def submanifold(self, features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
        """The centre reads a row itself, and later offsets read first rows. Earlier ones mirror those."""
        centre, weight = len(weight) // 2, weight.to(features.dtype)
        earlier = torch.nn.functional.pad(weight[:centre], (0, 0, 0, 0, 0, centre + 1))
        later = torch.nn.functional.pad(weight[centre + 1 :], (0, 0, 0, 0, centre + 1, 0))
        output = sparse_conv(features.index_select(0, self.firsts), later, kernel_map)
        output = torch.addmm(output.index_select(0, self.parents), features, weight[centre])
        return output.index_add(0, self.firsts, sparse_conv(self.summed(features), earlier, kernel_map))


def merged(coords: Tensor) -> tuple[Index, Repeats | None]:
    """The distinct voxels, and how the rows map to them if any repeat. It waits for the device."""
    index = Index(coords)
    if int((index.table >= 0).sum()) == len(coords):
        return index, None
    cells, parents = downsample_coords(coords, 1)
    rows = torch.arange(len(coords), device=coords.device)
    firsts = rows.new_empty(len(cells)).scatter_reduce_(0, parents, rows, "amin", include_self=False)
    return Index(cells), Repeats(parents, firsts)
