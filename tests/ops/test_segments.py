import math

import pytest
import torch
import torch.nn.functional as F

from surefoot import InputError, deferred_checks, ops
from surefoot.ops._segments import reference
from tests.ops.specs.segments import segments
from tests.ops.tester.spec import Call, results

REDUCTIONS = ("sum", "mean", "min", "max")


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_the_reference_is_torchs_scatter_reduce(reduce):
    values, indptr = segments((3, 0, 6, 1), 2)
    values = values.detach().double().round().add(0.5).requires_grad_()  # Ties, but none with torch's zeros.

    def scattered(values, indptr, reduce):
        rows = torch.repeat_interleave(indptr.diff())[:, None].expand_as(values)
        name = {"min": "amin", "max": "amax"}.get(reduce, reduce)
        return values.new_zeros(4, 2).scatter_reduce(0, rows, values, name, include_self=False)

    call = Call(values, indptr, reduce)
    torch.testing.assert_close(results(reference.segment_reduce, call), results(scattered, call))


def check_values_that_are_not_finite(device):
    values, indptr = segments((2, 2, 2, 40, 40), 4)
    values = values.detach()
    values[0, 0] = values[3, 1] = values[20, 2] = math.nan
    values[4, 0], values[4:6, 1], values[50, 0], values[46:, 1] = math.inf, -math.inf, math.inf, -math.inf
    values[4, 2], values[60, 2], values[:, 3] = -math.inf, -math.inf, 1e4 * values[:, 3]
    for name, extra in [*(("segment_reduce", (reduce,)) for reduce in REDUCTIONS), ("segment_softmax", ())]:
        ours = getattr(ops, name)(values.to(device), indptr.to(device), *extra).cpu()
        expected = getattr(reference, name)(values, indptr, *extra).float()
        torch.testing.assert_close(ours, expected, equal_nan=True, rtol=1e-4, atol=1e-5)


def test_nan_and_infinity_behave_as_in_torch(anywhere):
    anywhere(check_values_that_are_not_finite)


def check_a_deferred_fault_is_harmless(device):
    values = torch.randn(600, 4, device=device, requires_grad=True)
    indptr = torch.tensor([-9, 2**40, 3, -(2**62), 590], device=device)
    with pytest.raises(InputError, match=r"indptr\[0\] is -9"), deferred_checks():
        ops.segment_reduce(values, indptr, "mean").sum().backward()
    assert values.grad.shape == values.shape


def test_a_malformed_indptr_stays_in_bounds_until_it_is_reported(anywhere):
    anywhere(check_a_deferred_fault_is_harmless)


def test_a_long_half_precision_segment_is_summed_in_float32(device):
    values, indptr = torch.ones(70_000, 1, device=device).half(), torch.tensor([0, 70_000], device=device)
    assert ops.segment_reduce(values, indptr, "mean").item() == 1


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [1, 20, 160])
def test_the_gpu_matches_the_cpu_on_tiny_and_huge_segments_and_repeats(channels):
    torch.manual_seed(0)
    lengths = torch.cat(
        [torch.randint(6, (5000,)), torch.tensor([100_000, 513, 0]), torch.randint(90, (300,))]
    )
    values, indptr = segments(lengths.tolist(), channels)
    calls = [(ops.segment_reduce, Call(values, indptr, reduce)) for reduce in REDUCTIONS]
    for function, call in [*calls, (ops.segment_softmax, Call(values, indptr))]:
        first, again = (results(function, call.to("cuda")) for _ in range(2))
        assert all(map(torch.equal, first, again))
        torch.testing.assert_close(first, results(function, call), check_device=False, rtol=1e-4, atol=2e-3)


@pytest.mark.gpu
def test_more_than_two_billion_values():
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of GPU memory")
    rows = 2**25 + 1000
    values = torch.zeros(rows, 64, dtype=torch.float16, device="cuda")
    values[-3], values[-1] = 2, 3
    indptr = F.pad(torch.tensor([rows - 2, rows], device="cuda"), (1, 0))
    assert ops.segment_reduce(values, indptr, "sum").tolist() == [[2] * 64, [3] * 64]
