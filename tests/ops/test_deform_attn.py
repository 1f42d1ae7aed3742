"""What the shared tester leaves out of deformable attention."""

import pytest
import torch

from surefoot import InputError, ops
from tests.ops.specs.deform_attn import SPECS, attention
from tests.ops.tester.spec import assert_matches_reference, results


def check_sorted_backward(device, **sizes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("surefoot.ops._deform_attn.gpu._LEAST_SORTED", 0)
        assert_matches_reference(SPECS[0], attention(batch=2, **{"queries": 8} | sizes).to(device))


def test_sorted_backward_when_interpreted(interpreter):
    assert "_add_runs" in {launch.name for launch in interpreter.run(check_sorted_backward, "cpu")}


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [5, 32])
def test_sorted_backward(channels):
    check_sorted_backward("cuda", shapes=((9, 14), (5, 7), (1, 1)), queries=300, channels=channels, points=4)


def test_levels_are_checked_again_once_they_change(device):
    given = attention().to(device).args
    ops.ms_deform_attn(*given)
    with pytest.raises(InputError, match="the 7 rows"):
        ops.ms_deform_attn(given[0][:, 1:], *given[1:])
    given[2].add_(1)
    with pytest.raises(InputError, match="level 1"):
        ops.ms_deform_attn(*given)


def test_half_values_take_float32_locations(device):
    call = attention().to(device)
    expected = results(ops.ms_deform_attn, call)
    found = results(lambda value, *others: ops.ms_deform_attn(value.half(), *others), call)
    assert found[0].dtype == torch.float16
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-2, atol=0.1)
