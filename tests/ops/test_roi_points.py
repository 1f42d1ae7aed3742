"""Pooling the points in 3D boxes, against its definition."""

import math
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from surefoot._runtime.faults import WORDS, decode
from surefoot.ops._roi_points import reference


def scene(dtype, points=150):
    """One box is empty, one has a negative side, and one holds more points than are ranked at once."""
    torch.manual_seed(0)
    boxes = [[2, 2, 2, 3, 1, 2, 0.6], [9, 9, 9, 1, 1, 1, 0], [2, 2, 2, -3, 3, 3, 0], [2, 2, 2, 5, 4, 4, -2]]
    cloud, features = torch.rand(points, 3) * 4, torch.randn(points, 33).round()  # With ties.
    cloud[0] = math.nan
    return torch.tensor(boxes, dtype=dtype), cloud.to(dtype), features.to(dtype)


def check_kernels(device, kind="gpu", dtype=torch.float32, points=150):
    kernels, (boxes, cloud, features) = (
        import_module(f"surefoot.ops._roi_points.{kind}"),
        scene(dtype, points),
    )
    record, lowered = torch.zeros(WORDS, dtype=torch.int64, device=device), boxes.clone()
    lowered[:, 2] -= boxes[:, 5] / 2
    rest = cloud.to(device), features.to(device)
    for mean, given, from_bottom in ((False, boxes, False), (True, lowered, True)):
        tracked = features.double().requires_grad_()
        expected = reference.pool_cells(boxes, cloud, tracked, (3, 2, 2), 9, mean)
        pooled, gradient = torch.ones_like(expected, dtype=dtype, device=device), torch.zeros_like(rest[1])
        winners, members = (pooled.new_zeros(4, 3, 2, 2, each, dtype=torch.int32) for each in (33, 10))
        kernels.pool_cells(given.to(device), *rest, winners, members, pooled, mean, from_bottom, 0, record)
        kernels.spread_cells(winners, members, pooled + 1, gradient, mean)
        slope = torch.autograd.grad(expected, tracked, expected + 1)[0]
        assert_close((pooled.cpu(), gradient.cpu()), (expected.to(dtype), slope.to(dtype)))
        assert members[..., 0].max() == 9 and not record.any()

    both = [torch.stack([each, each.flip(0)]) for each in (boxes, cloud, features)]
    expected = torch.stack([reference.pool_rows(*sample, 40) for sample in zip(*both, strict=True)]).to(dtype)
    both[0][1, 3, 6], expected[1, 3] = math.inf, 0
    pooled, empty = torch.ones_like(expected, device=device), torch.full((2, 4), 7, device=device).int()
    kernels.pool_rows(*(each.to(device) for each in both), pooled, empty, False, 0, record)
    assert pooled.cpu().equal(expected) and empty.tolist() == [[0, 1, 1, 0], [0, 1, 1, 1]]
    assert decode(record.tolist()).position == 55


def check_in_small_blocks(device):
    with patch("surefoot.ops._roi_points.gpu._POINTS", 128):
        check_kernels(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_cpu_follows_the_definition(dtype):
    check_kernels("cpu", "cpu", dtype)


def test_the_interpreted_kernels_follow_the_definition(interpreter):
    interpreter.run(check_in_small_blocks, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_gpu_follows_the_definition(dtype):
    check_kernels("cuda", "gpu", dtype, points=4500)
