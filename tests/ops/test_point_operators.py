"""Clouds large enough for the index, beside brute force."""

import math

import pytest
import torch

import surefoot
from surefoot import InputError, ops
from surefoot.ops._points import reference
from tests.ops.specs.points import lattice


def assert_searches_agree(queries, points, radius, k, device, **batch):
    given = queries.to(device), points.to(device)
    rows, distances = ops.knn(*given, k, **batch)
    expected = reference.knn(queries, points, k, **batch)
    assert torch.equal(rows.cpu(), expected[0])
    torch.testing.assert_close(distances.cpu(), expected[1].to(points.dtype))
    in_ball = ops.ball_query(*given, radius, k, **batch)
    assert torch.equal(in_ball.cpu(), reference.ball_query(queries, points, radius, k, **batch))


def assert_samples_agree(points, count, device, **batch):
    rows = ops.farthest_point_sample(points.to(device), count, **batch)
    assert torch.equal(rows.cpu(), reference.farthest_point_sample(points, count, **batch))


def check_large_clouds_kernels(device, size=150):
    """On clouds small enough to interpret. `k` takes a second pass."""
    torch.manual_seed(0)
    points, lengths = lattice(size + 3, side=9), [3, 0, size]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("surefoot.ops._points.gpu_sample._is_small", lambda *_: False)
        patch.setattr("surefoot.ops._points.gpu_search._is_small", lambda *_: False)
        patch.setattr("surefoot.ops._points.gpu_search._WARPS_AT_ONCE", 1)
        assert_samples_agree(points, [4, 1, size // 9], device, lengths=lengths)
        few = points[:4].to(device)
        assert torch.equal(ops.knn(few, few, 2)[0].cpu(), reference.knn(points[:4], points[:4], 2)[0])
        assert_searches_agree(points[:2], points, 4.0, 34, device, query_lengths=[1, 0, 1], lengths=lengths)


def test_the_kernels_for_large_clouds(anywhere):
    pytest.importorskip("triton")
    anywhere(check_large_clouds_kernels)


@pytest.mark.parametrize(
    ("side", "dtype"),
    [(1, torch.float32), (3, torch.float64), (40, torch.float32), (2000, torch.float32)],
    ids=str,
)
def test_ties_and_repeated_points(side, dtype, device):
    torch.manual_seed(0)
    size = 36_000 if device.type == "cuda" else 1500
    points, queries = lattice(2, size, side=side).to(dtype), lattice(2, 12, side=side + 2).to(dtype)
    assert_samples_agree(points, 150, device)
    assert_searches_agree(queries, points, side // 8 + 1, 70, device)
    lengths = [size - 7, 0, 7, size]
    assert_samples_agree(points.flatten(0, 1), [100, 2, 9, 0], device, lengths=lengths)
    batch = {"query_lengths": torch.tensor([8, 2, 2, 12]), "lengths": torch.tensor(lengths)}
    assert_searches_agree(queries.flatten(0, 1), points.flatten(0, 1), side // 8 + 1, 9, device, **batch)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "count"), [(700, 700), (4096, 400), (5000, 5100), (1_100_000, 3000)])
def test_both_devices_give_the_same_bits(size, count):
    torch.manual_seed(0)
    points = torch.randn(size, 3) ** 3
    points[::3] = points[1].clone()
    rows = ops.farthest_point_sample(points, count)
    assert torch.equal(ops.farthest_point_sample(points.cuda(), count).cpu(), rows)
    for search in (lambda *clouds: ops.knn(*clouds, 16), lambda *clouds: ops.ball_query(*clouds, 0.2, 16)):
        on_gpu, on_cpu = points.cuda(), search(points[:30_000], points)
        torch.testing.assert_close(
            search(on_gpu[:30_000], on_gpu), on_cpu, check_device=False, rtol=0, atol=0
        )


def test_bad_values_are_harmless_until_they_are_reported(device):
    points = torch.randn(40_000 if device.type == "cuda" else 300, 3, device=device)
    points[::3], points[1::7] = math.nan, math.inf
    lengths = torch.tensor([-5, 2**31 - 1, 9], device=device)
    with pytest.raises(InputError, match=r"points\[0, 0\] is nan"), surefoot.deferred_checks():
        found = [
            ops.farthest_point_sample(points, 50),
            ops.knn(points[:99], points, 5)[0],
            ops.knn(points[:99], points, 5, query_lengths=lengths, lengths=lengths)[0],
            ops.ball_query(points[:99], points, 1, 5, query_lengths=lengths.flip(0), lengths=lengths),
        ]
    assert all(rows.min() >= -1 and rows.max() < len(points) for rows in found)


def test_gradients_repeat_bit_for_bit(device):
    features = torch.randn(5, 8, device=device, requires_grad=True)
    rows, incoming = torch.randint(5, (9000,), device=device), torch.randn(9000, 8, device=device)
    first, second = (torch.autograd.grad(ops.group_points(features, rows), features, incoming) for _ in "12")
    assert torch.equal(*first, *second)


def test_the_hint_for_a_huge_coordinate_drops_it():
    with pytest.raises(InputError, match=r"points\[\(points.abs\(\) < 1e\+18\).all\(-1\)\]"):
        ops.farthest_point_sample(torch.full((1, 3), 1e20), 1)
