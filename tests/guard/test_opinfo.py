"""No false alarm and no changed result on the inputs with which torch tests the guarded operators."""

import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_leaves

from surefoot import guard
from tests.guard.misuses import assert_same, reseed
from tests.processes import process_context

OPERATORS = re.compile(
    r"__getitem__|_segment_reduce|_unsafe_masked_index.*|bernoulli|bincount|gather|index_.*|lu_unpack"
    r"|masked_scatter|multinomial|normal|put|repeat_interleave|scatter.*|searchsorted|take.*"
    r"|nn.functional.((binary_)?cross_entropy|ctc_loss|embedding.*|max_unpool.*|multi(label)?_margin_loss"
    r"|nll_loss|one_hot)"
)


def outcome(info, sample, device):
    """Results, gradients and the next random number."""
    reseed(device)
    sample = sample.transform(_copy)
    arguments = tree_leaves((sample.input, sample.args, sample.kwargs))
    inputs = [one for one in arguments if isinstance(one, torch.Tensor) and one.requires_grad]
    results = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
    total = sum(result.sum() for result in results if result.requires_grad)
    gradients = torch.autograd.grad(total, inputs, allow_unused=True) if torch.is_tensor(total) else ()
    dense = [gradient.to_dense() for gradient in gradients if gradient is not None]
    return [result.detach() for result in results], dense, torch.rand((), device=device)


def _copy(value):
    """Some operators write to their inputs."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or 0 in value.stride():
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def compare_all(device):
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

    counts = {}
    for info in filter(lambda info: OPERATORS.fullmatch(info.name), op_db):
        dtype = torch.float64 if info.supports_dtype(torch.float64, device) else torch.int64
        differentiable = info.supports_autograd and dtype.is_floating_point
        samples = list(info.sample_inputs(device, dtype, requires_grad=differentiable))
        outcomes = []
        for context in (nullcontext(), guard(), guard(deferred=True)):
            with context:
                outcomes.append([outcome(info, sample, device) for sample in samples])
        for guarded in outcomes[1:]:
            if device == "cpu":
                assert_same(guarded, outcomes[0])
            elif not re.search("unpool|put|copy|scatter$", info.name):  # These race on repeated indices.
                torch.testing.assert_close(guarded, outcomes[0], equal_nan=True)  # Atomics add in any order.
        counts[info.full_name] = len(samples)
    return counts


def test_torchs_own_samples_pass_unchanged(device):
    pytest.importorskip("expecttest")
    # Importing the samples freezes torch's global flags, so it gets a process of its own.
    with ProcessPoolExecutor(1, process_context(device.type)) as child:
        counts = child.submit(compare_all, device.type).result()
    assert len(counts) >= 45
    assert all(counts.values())
