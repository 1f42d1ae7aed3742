"""What the shared tester leaves out: rounding at cell edges, the padded form, real scans and sizes."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from surefoot import InputError, deferred_checks, ops
from surefoot.ops._voxels import reference
from surefoot.ops._voxels.grid import checked_grid
from tests.ops.specs.voxels import RANGE, SIZE, cloud, padded_batch

PILLAR, KITTI = (0.16, 0.16, 4), (0, -39.68, -3, 69.12, 39.68, 1)


def assert_equal(actual, expected):
    assert_close(tuple(actual), tuple(expected), rtol=0, atol=0, check_device=False)


def check_cell_edges(device):
    """KITTI stores millimetres, so real points do lie on edges."""
    for dtype in (np.float32, np.float64):
        edges = (np.arange(1, 496) * 0.16 - 39.68).round(3).astype(dtype)
        ys = np.concatenate([np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf)])
        points = torch.tensor(np.stack([0 * ys, ys, 0 * ys], 1), device=device)
        rows, cells, _ = ops.voxelize(points, PILLAR, KITTI)
        assert cells[rows, 1].tolist() == np.floor((ys - dtype(-39.68)) / dtype(0.16)).tolist()


def check_range_ends(device):
    # In float32 the first upper edge divides to less than its cell count, and the second's neighbour to it.
    for size, low, high, last in ((0.3, 0, 2.1, 6), (0.16, -39.68, 39.68, 495), (3, 0, 10, 3)):
        ends = torch.tensor([low, high], dtype=torch.float32)
        xs = torch.cat([ends, ends.nextafter(ends - 1)])
        points = torch.stack([xs, 0 * xs, 0 * xs], 1).to(device)
        rows, cells, _ = ops.voxelize(points, size, (low, 0, 0, high, 1, 1))
        assert (rows.tolist(), cells[:, 0].tolist()) == ([0, -1, -1, 1], [0, last])


def check_padded_form(device):
    torch.manual_seed(0)
    points = padded_batch().to(device)
    padded = ops.voxelize_padded(points, SIZE, RANGE, 2, 30)
    rows, real = padded.point_voxels, padded.counts > 0
    assert real.view(3, 30).sum(1).tolist()[1:] == [0, 30]
    assert_equal([field[real] for field in padded[:3]], reference.voxelize(points.cpu(), SIZE, RANGE, 2, 30))
    assert (padded.cells[~real] == -1).all() and not padded.voxels[~real].any()
    assert rows[rows >= 0].bincount(minlength=90).tolist() == padded.counts.tolist()
    assert (padded.voxels[rows[rows >= 0]] == points[rows >= 0][:, None]).all(2).any(1).all()


def check_deferred_scatter(device):
    features = torch.tensor([[1.0], [2], [3]], device=device, requires_grad=True)
    cells = torch.tensor([[1, 0, 0], [9, 0, 0], [1, 0, 1]], device=device)
    with pytest.raises(InputError, match=r"cells\[1, 0\] is 9"), deferred_checks():
        canvas = ops.scatter_pillars(features, cells, (1, 2))
        canvas.sum().backward()
    assert (canvas.flatten().tolist(), features.grad.flatten().tolist()) == ([0, 1], [1, 0, 0])


@pytest.mark.parametrize(
    "check", [check_cell_edges, check_range_ends, check_padded_form, check_deferred_scatter]
)
def test_on_every_kind_of_kernel(check, anywhere):
    anywhere(check)


def test_the_grid_may_be_given_as_tensors_or_arrays():
    points = cloud(50) * 20
    expected = ops.voxelize(points, PILLAR, KITTI, 3, 20)
    assert_equal(ops.voxelize(points, torch.tensor(PILLAR), np.float32(KITTI), np.int64(3), 20), expected)
    assert checked_grid("test", torch.tensor(PILLAR), np.float32(KITTI)).shape == [432, 496, 1]


def test_clouds_on_two_devices_are_refused():
    with pytest.raises(InputError, match=r"points\[1\] is on meta, but points\[0\] is on cpu"):
        ops.voxelize([cloud(2), cloud(2).to("meta")], SIZE, RANGE)


def test_the_canvas_is_channels_last_and_may_be_changed_in_place(device):
    features = torch.ones(1, 3, device=device, requires_grad=True)
    canvas = ops.scatter_pillars(features, torch.tensor([[1, 2, 0, 0]], device=device), (4, 5), 2)
    assert canvas.is_contiguous(memory_format=torch.channels_last)
    canvas.mul_(2).sum().backward()
    assert features.grad.tolist() == [[2, 2, 2]]


def test_threads_do_not_change_the_result():
    points, threads = torch.rand(3, 30_000, 4) * 40 - 2, torch.get_num_threads()
    results = []
    try:
        for count in (1, 4):
            torch.set_num_threads(count)
            results.append(ops.voxelize(points, PILLAR, KITTI, 2, 2000))
    finally:
        torch.set_num_threads(threads)
    assert_equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [PILLAR, (5, 5, 4), 0.001])
@pytest.mark.parametrize("limits", [(32, 16000), ()])
def test_a_gpu_gives_the_bits_of_the_cpu(size, limits):
    points = (torch.randn(3, 120_000, 4) * torch.tensor([30, 20, 1, 1])).round(decimals=3)
    points[1, 70_000:] = math.nan
    for given in (points, points[0]):
        assert_equal(
            ops.voxelize(given.cuda(), size, KITTI, *limits), ops.voxelize(given, size, KITTI, *limits)
        )


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    index = torch.arange(2**16 + 8, device="cuda")
    points = torch.stack([index % 256, index // 256, 0 * index, 1 + 0 * index], 1).half()
    voxels, cells, _ = ops.voxelize(points, 1, (0, 0, 0, 256, 512, 1), 2**13)
    assert voxels.numel() > 2**31 and torch.equal(voxels[:, 0], points) and not voxels[-9:, 1:].any()
    del voxels
    cells[:, 1] += 2**15
    canvas = ops.scatter_pillars(points.repeat(1, 64), cells, (2**15 + 512, 256))
    assert canvas.numel() > 2**31 and torch.equal(canvas[0, :4, 2**15 + 256, 7], points[-1])
