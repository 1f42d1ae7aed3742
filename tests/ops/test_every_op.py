"""The checks that every operator passes."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from surefoot import InputError, ops
from surefoot._runtime.declare import NAMESPACE
from tests.ops.specs import SPECS
from tests.ops.tester import runs
from tests.ops.tester.compiler import REPEAT_OTHERS, compile_launch, in_bfloat16
from tests.ops.tester.spec import assert_matches_reference, results

_SANITIZER_PARTS = 6  # Each takes minutes, so they are spread over the workers.


def case(op, *rest):
    """Operators spread over the workers. The tests of each stay together, so its kernels compile once."""
    return pytest.param(op, *rest, marks=pytest.mark.xdist_group(op))


every_op = pytest.mark.parametrize("op", [case(op) for op in SPECS])
every_sample = pytest.mark.parametrize(
    ("op", "sample"), [case(op, sample) for op, spec in SPECS.items() for sample in spec.samples]
)


def test_every_public_function_has_a_spec():
    functions = {name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))}
    assert functions <= {name for spec in SPECS.values() for name in (spec.name, *spec.aliases)}


@every_sample
def test_matches_the_reference(op, sample, device):
    assert_matches_reference(SPECS[op], SPECS[op].sample(sample).to(device))


@every_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes(op, dtype, device):
    assert_matches_reference(SPECS[op], SPECS[op].sample().cast(dtype).to(device))


@every_op
def test_strided_inputs(op, device):
    assert_matches_reference(SPECS[op], SPECS[op].sample().to(device).strided())


@every_op
def test_autocast_changes_nothing(op, device):
    call = SPECS[op].sample().to(device)
    with torch.autocast(device.type, torch.bfloat16):
        inside = results(SPECS[op].function, call)
    torch.testing.assert_close(inside, results(SPECS[op].function, call))


@every_op
def test_bad_input_is_named_and_the_device_goes_on(op, device):
    runs.check_errors(op, device)
    assert_matches_reference(SPECS[op], SPECS[op].sample().to(device))


@every_op
def test_mixed_devices_are_refused(op):
    call = SPECS[op].sample()
    if len(call.tensors) < 2:
        pytest.skip("it takes one tensor")
    devices = iter(["cpu", *["meta"] * len(call.tensors)])
    call = call.map(lambda tensor: tensor.to(next(devices)))
    with pytest.raises(InputError, match=r"is on meta, but \w+ is on cpu"):
        SPECS[op].function(*call.args, **call.kwargs)


@every_op
def test_gradcheck(op):
    spec = SPECS[op]
    call = spec.sample().cast(torch.float64)

    def tracked_outputs(*_perturbed_in_place):
        return tuple(
            out for out in tree_leaves(spec.function(*call.args, **call.kwargs)) if out.requires_grad
        )

    if not tracked_outputs():
        pytest.skip("it has no gradient")
    assert torch.autograd.gradcheck(tracked_outputs, call.differentiable)


class RawCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == NAMESPACE:
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@every_op
def test_opcheck(op):
    with RawCalls() as raw:
        results(SPECS[op].function, SPECS[op].sample())
    if SPECS[op].has_kernel:
        assert raw.calls
    for operator, args in raw.calls:
        torch.library.opcheck(operator, tree_map_only(torch.Tensor, torch.Tensor.detach, args))


@every_op
def test_compiles_as_one_graph(op):
    spec = SPECS[op]
    compiled = torch.compile(spec.function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, spec.sample()), results(spec.function, spec.sample()))


@every_sample
def test_interpreted_triton_matches_the_reference(op, sample, interpreter):
    interpreter.run(runs.check_sample, op, sample)


@every_op
def test_interpreted_triton_takes_strided_and_bad_input(op, interpreter):
    interpreter.run(runs.check_sample, op, None, torch.float32, True)
    interpreter.run(runs.check_errors, op)


@every_op
def test_kernels_compile_for_ampere_and_hopper(op, interpreter):
    typical = interpreter.run(runs.check_sample, op, None, torch.float16)
    variants = {in_bfloat16(launch) for launch in typical}
    variants |= interpreter.run(runs.check_sample, op, None, torch.float64)
    for sample in SPECS[op].other_variants:
        variants |= interpreter.run(runs.check_sample, op, sample)
    assert bool(typical) == SPECS[op].has_kernel
    for_ampere = () if op in REPEAT_OTHERS else typical
    for launch, capability in [*((one, 80) for one in for_ampere), *((one, 90) for one in variants)]:
        assert compile_launch(launch, capability).asm["cubin"]


@pytest.mark.gpu
@every_op
def test_runs_on_the_current_stream(op):
    spec = SPECS[op]
    ready = spec.sample().to("cuda")
    expected = results(spec.function, ready)
    late = ready.map(torch.zeros_like)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would run now, and read zeros.
        for empty, full in zip(late.tensors, ready.tensors, strict=True):
            empty.detach().copy_(full)
        torch.testing.assert_close(results(spec.function, late), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_runs_on_a_gpu_that_is_not_current(op):
    with torch.cuda.device(0):
        assert_matches_reference(SPECS[op], SPECS[op].sample().to("cuda:1"))
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("part", range(_SANITIZER_PARTS))
def test_compute_sanitizer_finds_nothing(part):
    ops = list(SPECS)[part::_SANITIZER_PARTS]
    finished = subprocess.run(
        ["compute-sanitizer", "--error-exitcode=1", sys.executable, "-m", runs.__name__, *ops],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # Or overruns land in torch's own pool.
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stdout[-4000:] + finished.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in finished.stdout
