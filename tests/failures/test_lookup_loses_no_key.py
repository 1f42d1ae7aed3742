"""torchsparse's table overflows on strided coordinates, and gives -1 for keys that are there."""

import pytest
import torch

from surefoot import ops


def lattice(across, along, stride, device):
    x, z = (torch.arange(count, dtype=torch.int32, device=device) * stride for count in (across, along))
    zero = x.new_zeros(1)
    return torch.cartesian_prod(zero, x, zero, z)


def assert_all_are_found(coords):
    order = torch.randperm(len(coords), device=coords.device)
    assert torch.equal(ops.coord_lookup(coords[order], coords), order)
    assert (ops.coord_lookup(coords + coords.new_tensor([0, 0, 1, 0]), coords) == -1).all()


@pytest.mark.parametrize("stride", [8, -8, 2**26])
def test_the_wall_on_which_it_loses_505_of_1024(stride, device):
    assert_all_are_found(lattice(32, 32, stride, device))


def test_negative_coordinates_find_their_floored_parents(device):
    coords = lattice(31, 31, 1, device) - torch.tensor([0, 15, 3, 15], dtype=torch.int32, device=device)
    cells, parents = ops.downsample_coords(coords, 8)
    assert torch.equal(cells[parents], coords >> 3)
    assert torch.equal(ops.coord_lookup(coords >> 3, cells), parents)


@pytest.mark.gpu
def test_a_hundred_million_keys():
    assert_all_are_found(lattice(10_000, 10_000, -8, "cuda"))
