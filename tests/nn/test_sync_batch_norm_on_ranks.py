"""SyncBatchNorm across processes. Each group of ranks starts once and runs every check."""

import copy
import traceback
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from surefoot.nn import BatchNormAct, SyncBatchNorm
from surefoot.nn._joined_batch import normalize_joined
from tests.nn.joined_batch import Case, channel_slice, channels_last, check_case, contiguous, strided
from tests.ranks import run_on_ranks

UNEQUAL = Case([(3, 4, 5), (1, 7, 2), (2, 3, 3)])
WIDE = replace(UNEQUAL, channels=65, layouts=(channels_last,), grad_layout=channels_last)
HALF = {"dtype": torch.float16, "layer_dtype": torch.float16}
CASES = {
    "equal": Case([(2, 4, 4)] * 3),
    "unequal": UNEQUAL,
    "2D": Case([(5,), (2,), (3,)]),
    "3D": Case([(2, 7), (3, 1), (1, 4)], layouts=(contiguous, channels_last)),
    "5D": Case([(2, 2, 3, 4), (1, 3, 2, 2)]),
    "5D channels-last": Case([(2, 2, 3, 4), (1, 3, 2, 2)], layouts=(channels_last,)),
    "one channel": replace(UNEQUAL, channels=1, layouts=(contiguous, channels_last)),
    "first rank empty": Case([(0, 4, 4), (3, 4, 4), (1, 4, 4)]),
    "only first rank has values": Case([(3, 4, 4)]),
    "empty image": Case([(2, 0, 4), (3, 4, 4)]),
    "all empty": Case([(0, 4, 4)]),
    "all empty, cumulative": Case([(0, 4, 4)], options={"momentum": None}),
    "one value on a rank": Case([(1, 1, 1), (4, 1, 1)], layouts=(channels_last,)),
    "one value on each rank": Case([(1, 1, 1)] * 3, std=0.01, mean=0, tolerance=1e-3),
    "one value in all": Case([(0, 1, 1), (1, 1, 1)]),
    "65 channels, channels-last": WIDE,
    "65 channels, many blocks": replace(WIDE, shapes=[(2, 67, 61), (1, 3, 3)]),
    "channels-last with a contiguous gradient": replace(WIDE, grad_layout=contiguous),
    "contiguous with a channels-last gradient": replace(WIDE, layouts=(contiguous,)),
    "non-contiguous": replace(UNEQUAL, layouts=(strided, channel_slice), grad_layout=strided),
    "half": replace(WIDE, layouts=(contiguous, channels_last), **HALF),
    "half, counting past its range": Case(
        [(1, 300, 300), (1, 2, 2)], channels=2, options={"affine": False}, **HALF
    ),
    "half, not affine": replace(WIDE, layouts=(contiguous, channels_last), options={"affine": False}, **HALF),
    "bf16 autocast": replace(WIDE, layouts=(contiguous, channels_last), dtype=torch.bfloat16, autocast=True),
    "double": replace(UNEQUAL, dtype=torch.float64, layer_dtype=torch.float64),
    "large mean": replace(UNEQUAL, mean=1000, std=1, layouts=(contiguous, channels_last), tolerance=1e-3),
    "variance far below eps": replace(UNEQUAL, mean=0, std=1e-6, options={"momentum": 1.0}),
    "cumulative average": replace(UNEQUAL, options={"momentum": None}),
    "not affine": replace(UNEQUAL, options={"affine": False}),
    "no running statistics": replace(UNEQUAL, options={"track_running_stats": False}),
    "one input needs no gradient": replace(UNEQUAL, ranks_without_input_grad=(0,)),
    "nothing on one rank needs a gradient": replace(
        UNEQUAL, options={"affine": False}, ranks_without_input_grad=(0,)
    ),
}


def counts_past_float32(device, group):
    big = 2**24 + 1
    count = big if dist.get_rank(group) == 0 else 2
    values = torch.full((count, 1), float(count == 2), device=device)
    _, statistics = normalize_joined(values, None, None, 1e-5, group)
    ones = 2 * (dist.get_world_size(group) - 1)
    share = ones / (big + ones)
    assert statistics.total.item() == big + ones
    assert statistics.mean.item() == pytest.approx(share, rel=1e-12, abs=0)
    assert statistics.variance.item() == pytest.approx(share * (1 - share), rel=1e-12, abs=0)


def one_collective_each_way_and_none_in_eval(device, group):
    layer = SyncBatchNorm(3, track_running_stats=False, process_group=group).to(device)
    values = torch.randn(dist.get_rank(group), 3, device=device)
    calls = []
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        output = layer(values).relu_()
        calls.append(all_reduce.call_count)
        output.sum().backward()
        calls.append(all_reduce.call_count)
        layer.eval()(values).sum().backward()
        calls.append(all_reduce.call_count)
    assert calls == [1, 2, 2]


def trains_inside_ddp(device, group):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 2)).double()
    converted = SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone), group)
    together = nn.parallel.DistributedDataParallel(converted.to(device), process_group=group)
    for sizes in ([3, 1, 2], [0, 4, 1], [2, 0, 0]):
        batch = torch.randn(sum(sizes[:ranks]), 3, dtype=torch.float64)
        alone(batch).square().sum().backward()
        own = batch.split(sizes[:ranks])[rank].to(device)
        (together(own).square().sum() * ranks).backward()  # DDP averages over ranks
        for parameter in (*alone.parameters(), *together.parameters()):
            parameter.data -= 0.01 * parameter.grad
            parameter.grad = None
    torch.testing.assert_close(converted.state_dict(), alone.state_dict(), check_device=False)


def fused_and_padded(device, group):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    alone, together = nn.BatchNorm1d(5), BatchNormAct(5, process_group=group, activation="relu").to(device)
    for sizes in ([3, 1, 2], [0, 4, 1]):
        torch.manual_seed(0)
        x, residual, gradient = (torch.randn(sum(sizes[:ranks]), 5) for _ in range(3))
        expected = (alone(x.requires_grad_()) + residual).relu()
        expected.backward(gradient)

        def own(tensor, padding, sizes=sizes):
            rows = tensor.detach().split(sizes[:ranks])[rank]
            return torch.cat([rows, torch.full((2, 5), padding)]).to(device)

        part, count = own(x, torch.nan).requires_grad_(), torch.tensor(sizes[rank], device=device)
        (actual := together(part, own(residual, torch.nan), count=count)).backward(own(gradient, torch.nan))
        torch.testing.assert_close((actual, part.grad), (own(expected, 0.0), own(x.grad, 0.0)))
    dist.all_reduce(together.weight.grad, group=group)
    torch.testing.assert_close(together.weight.grad.cpu(), alone.weight.grad)
    torch.testing.assert_close(together.state_dict(), alone.state_dict(), check_device=False)


def replays_in_a_cuda_graph(device, group):
    eager, graphed = (SyncBatchNorm(65, momentum=None, process_group=group).to(device) for _ in range(2))
    values = channels_last(torch.randn(1 + dist.get_rank(group), 65, 6, 6, device=device)).requires_grad_()
    grad = torch.randn_like(values)

    def step(layer):
        output = layer(values)
        return output.detach(), *torch.autograd.grad(output, (values, layer.weight, layer.bias), grad)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(eager)
        step(graphed)
    torch.cuda.synchronize()
    # NCCL's watchdog thread may still be polling the warm-up's events.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        replayed = step(graphed)
    for _ in range(2):
        values.data.normal_()
        graph.replay()
        torch.cuda.synchronize()
        expected = step(eager)
        torch.cuda.synchronize()
    torch.testing.assert_close(replayed, expected)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict())


def failures_in(group, device):
    checks = {name: partial(check_case, case) for name, case in CASES.items()}
    others = [
        counts_past_float32,
        one_collective_each_way_and_none_in_eval,
        trains_inside_ddp,
        fused_and_padded,
    ]
    if dist.get_backend(group) == "nccl":
        others.append(replays_in_a_cuda_graph)
    failures = []
    for name, check in (checks | {check.__name__: check for check in others}).items():
        try:
            check(device, group)
        except Exception:
            failures.append(f"{dist.get_backend(group)}, rank {dist.get_rank()}, {name}")
            print(failures[-1], traceback.format_exc(), flush=True)  # now, in case a later check hangs
    return failures


def subgroup_then_world(rank, device):
    """Check the last two ranks as a gloo group of their own, then all ranks on the default backend."""
    members = list(range(dist.get_world_size()))[-2:]
    subgroup = dist.new_group(members, backend="gloo")
    failures = failures_in(subgroup, device) if rank in members else []
    return failures + failures_in(dist.group.WORLD, device)


def test_cpu_ranks_equal_the_joined_batch():
    assert run_on_ranks(subgroup_then_world, 3) == [[], [], []]


@pytest.mark.gpu
def test_gpu_ranks_equal_the_joined_batch_on_nccl_and_gloo():
    assert run_on_ranks(subgroup_then_world, 2, backend="nccl", device="cuda") == [[], []]
