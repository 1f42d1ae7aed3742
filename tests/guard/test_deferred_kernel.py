"""The GPU's range check, interpreted with its addresses checked, and compiled."""

from math import inf, nan

import pytest
import torch

from surefoot import InputError, guard
from surefoot._guard.constraints import LARGEST, Kind, Limit
from surefoot._guard.deferred import cpu
from surefoot._runtime.faults import WORDS, decode
from tests.guard.misuses import MISUSES, assert_same, run
from tests.ops.conftest import interpreter  # noqa: F401
from tests.ops.tester.compiler import compile_launch, in_bfloat16

FLOATS = [0.0, -0.0, 1.0, 6e-8, 1.001, -6e-8, 65504.0, inf, -inf, nan]
SAMPLES = [
    (torch.int64, [-(2**63), -6, -5, 4, 5, 2**32, LARGEST], Limit(Kind.INDEX, "", -5, 4)),
    (torch.int64, [0, 2**40, 2**40 + 1, -100], Limit(Kind.LABEL, "", 0, 2**40, -100)),
    (torch.int32, [0, 2**31 - 1, -1], Limit(Kind.LENGTH, "", 0, LARGEST)),
    (torch.uint8, [3, 156, 255], Limit(Kind.LABEL, "", 0, 3, -100)),
    (torch.float16, FLOATS, Limit(Kind.PROBABILITY, "", 0, 1)),
    (torch.float32, FLOATS, Limit(Kind.RATE, "", 0, inf)),
    (torch.float64, [1.0, 5e-324, 0.0, nan], Limit(Kind.LARGEST_WEIGHT, "", 5e-324, inf)),
]


def compare_with_the_cpu(device, samples=SAMPLES):
    from surefoot._guard.deferred import gpu

    for dtype, tail, limit in samples:
        values = torch.tensor([1] * 2045 + tail + [1] * 1000 + tail, dtype=dtype)
        record, expected = torch.zeros(WORDS, dtype=torch.int64, device=device), torch.zeros(WORDS).long()
        assert_same(gpu.screen(values.to(device), record, limit).cpu(), cpu.screen(values, expected, limit))
        assert decode(record.tolist()) == decode(expected.tolist()) is not None


def run_every_misuse():
    """Here a legal call gets copies and repairs too, as it does on a GPU."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    for name, misuse in MISUSES.items():
        with guard(deferred=True):
            guarded = run(name, misuse.legal[-1], "cpu")
        assert_same(guarded, run(name, misuse.legal[-1], "cpu"))
        with pytest.raises(InputError) as caught, guard(deferred=True):
            run(name, misuse.bad[0], "cpu")
        assert str(caught.value).splitlines()[0] == misuse.sentence, name


def test_interpreted_it_agrees_with_the_cpu_and_it_compiles(interpreter):  # noqa: F811
    launches = interpreter.run(compare_with_the_cpu, "cpu")
    assert len(launches) == 6
    for launch in launches | set(map(in_bfloat16, launches)):
        assert compile_launch(launch, 90).asm["cubin"]


def test_interpreted_it_serves_every_rule(interpreter):  # noqa: F811
    assert interpreter.run(run_every_misuse)


@pytest.mark.gpu
def test_it_agrees_with_the_cpu():
    compare_with_the_cpu("cuda", [*SAMPLES, (torch.bfloat16, FLOATS, Limit(Kind.PROBABILITY, "", 0, 1))])
