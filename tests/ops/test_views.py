import math

import pytest
import torch

from surefoot import ops
from surefoot.ops._neighbourhoods import reference
from tests.ops.specs.views import FISHEYE, PINHOLE, poses

AT_ORIGIN = torch.eye(4)[None]


def seen_by_a_pinhole(points, device="cpu", **options):
    arguments = torch.tensor(points), AT_ORIGIN, torch.tensor([[100.0, 100, 20, 10]])
    seen = ops.visible_points(*(tensor.to(device) for tensor in arguments), (21, 41), **options)[0]
    return {int(seen[row, column]): (column, row) for row, column in (seen >= 0).nonzero().tolist()}


def check_ties(device):
    assert seen_by_a_pinhole([[0.0, 0, 5]] * 2, device) == {0: (20, 10)}
    # Each wins an edge of its splat, and both have the same centre pixel.
    assert seen_by_a_pinhole([[-0.02, 0, 5], [0.021, 0, 5]], device, voxel_size=0.04) == {1: (20, 10)}


def test_the_earlier_point_wins_a_tie_and_the_later_keeps_a_shared_pixel(anywhere):
    anywhere(check_ties)


def test_a_splat_hides_exactly_its_rectangle():
    # At 1 m it is (1 + 1.5 exp(-1 / ln 1e6)) * 0.05 * 100 = 11.98 pixels wide: columns 14 to 26.
    behind = [[(column - 20) * 0.19, 0, 19] for column in (13, 14, 26, 27)]
    assert seen_by_a_pinhole([[0, 0, 1], *behind]) == {0: (20, 10), 1: (13, 10), 4: (27, 10)}


def street(points):
    cloud = torch.rand(points, 3, dtype=torch.float64) * torch.tensor([40, 16, 6]) - torch.tensor([20, 8, 2])
    cloud[::2, 2], cloud[1::4, 1] = -2, 8
    return cloud + 0.01 * torch.randn_like(cloud)


@pytest.mark.gpu
@pytest.mark.parametrize("lens", [PINHOLE, FISHEYE, None])
def test_the_gpu_sees_what_the_cpu_does_on_every_run(lens):
    torch.manual_seed(0)
    points, to_world, intrinsics = street(200_000) + 3000, poses(40).double(), None
    to_world[:, :, 3] += 3000
    if lens:
        intrinsics = torch.tensor([[60 * value for value in lens[:4]] + list(lens[4:])]).repeat(40, 1)
    expected = ops.visible_points(points, to_world, intrinsics, (720, 1080))
    assert (expected >= 0).sum() > 100_000
    on_gpu = [None if tensor is None else tensor.cuda() for tensor in (points, to_world, intrinsics)]
    for _ in range(2):
        assert torch.equal(ops.visible_points(*on_gpu, (720, 1080)).cpu(), expected)


def check_search(device):
    """A flat ring is cut by the curve, so that some nearest points lie at its other end."""
    torch.manual_seed(0)
    angles = 2 * math.pi * torch.rand(12, dtype=torch.float64)
    points = torch.stack([angles.cos(), angles.sin(), 0 * angles], dim=1)
    members = ops.neighbourhood_features(points.to(device), 2).members
    assert torch.equal(members.cpu(), reference.neighbourhood_features(points, 2)[0])


def test_the_search_is_exact(anywhere):
    anywhere(check_search)


def test_lines_planes_balls_and_coinciding_points(device):
    steps = torch.arange(3.0, device=device)
    cube = torch.cartesian_prod(steps, steps, steps)
    for points, shape in (
        (cube[:3], [1, 0, 0]),
        (cube[::3], [0, 1, 0]),
        (cube, [0, 0, 1]),
        (0 * cube, [0, 0, 0]),
    ):
        found = ops.neighbourhood_features(points)
        torch.testing.assert_close(found.shape, points.new_tensor(shape).expand(len(points), 3))
        torch.testing.assert_close(found.normal.norm(dim=1), points.new_ones(len(points)))
    assert ops.neighbourhood_features(cube[::3]).normal.tolist() == [[0, 0, 1]] * 9
    assert ops.neighbourhood_features(cube[:1]).members.tolist() == [[0]]


@pytest.mark.gpu
@pytest.mark.parametrize("neighbours", [8, 50, 100])
def test_the_gpu_finds_the_cpus_neighbours_among_strays_and_twins(neighbours):
    torch.manual_seed(0)
    points = street(150_000) + 3000
    points[:20] *= 1 + torch.rand(20, 3)
    ours, expected = (ops.neighbourhood_features(cloud, neighbours) for cloud in (points.cuda(), points))
    assert torch.equal(ours.members.cpu(), expected.members)
    torch.testing.assert_close(ours[1:], expected[1:], check_device=False, rtol=1e-6, atol=1e-6)

    points[:5000] = points[-1]
    ours, expected = (ops.neighbourhood_features(cloud, neighbours) for cloud in (points.cuda(), points))
    torch.testing.assert_close(ours.radius.cpu(), expected.radius)
    assert (ours.members.sort(1).values.diff(dim=1) > 0).all()
