"""Each rule finds the first bad value and lets the last legal one pass, on every device and in both modes."""

import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from surefoot import InputError, guard
from surefoot._guard import checking, rules
from surefoot._guard.finding import Call
from tests.guard.misuses import MISUSES, assert_same, run, x

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|Sparse invariant)")
every_misuse = pytest.mark.parametrize("name", MISUSES)
both_modes = pytest.mark.parametrize("deferred", [False, True], ids=["default", "deferred"])


def fault_of(action, *arguments, deferred=False):
    with pytest.raises(InputError) as caught, guard(deferred=deferred):
        action(*arguments)
    return caught.value


@every_misuse
@both_modes
def test_bad_values_are_named(name, deferred, device):
    errors = [fault_of(run, name, value, device, deferred=deferred) for value in MISUSES[name].bad]
    assert str(errors[0]).splitlines()[0] == MISUSES[name].sentence
    assert all(error.report["file"].endswith("misuses.py") for error in errors)
    assert torch.ones(3, device=device).sum().item() == 3


@every_misuse
@both_modes
def test_legal_values_give_the_same_bits_and_random_numbers(name, deferred, device):
    with guard(deferred=deferred):
        guarded = [run(name, value, device) for value in MISUSES[name].legal]
    assert_same(guarded, [run(name, value, device) for value in MISUSES[name].legal])


@pytest.mark.parametrize("name", [name for name, misuse in MISUSES.items() if not misuse.silent])
@both_modes
def test_code_that_caught_or_matched_torchs_error_does_so_with_ours(name, deferred):
    for value in MISUSES[name].bad:
        with pytest.raises((IndexError, RuntimeError)) as torchs:
            run(name, value, "cpu")
        ours = fault_of(run, name, value, "cpu", deferred=deferred)
        assert isinstance(ours, torchs.type)
        assert isinstance(ours, IndexError) == (torchs.type is IndexError)
        assert str(ours).endswith(str(torchs.value))


@pytest.mark.parametrize(
    "call",
    [
        lambda: x(3).index_select(0, tensor([3])),
        lambda: x(3, 4).index_select(0, tensor([3])),
        lambda: x(3, 4, 2).index_select(2, tensor([3])),
        lambda: x(3, 4).index_add(0, tensor([3]), x(1, 4)),
        lambda: x(0, 4)[tensor([0])],
        lambda: x(3, 4).take_along_dim(tensor([12])),
        lambda: F.embedding_bag(tensor([[5]]), x(5, 2), mode="max"),
        lambda: F.embedding_bag(tensor([[5]]), x(5, 2).double()),
        lambda: F.embedding_bag(tensor([[-1]]), x(5, 2), max_norm=1),
        lambda: torch.sparse_coo_tensor(tensor([[3]]), x(1), (3,), check_invariants=True),
        lambda: torch.sparse_csr_tensor(tensor([0, 1]), tensor([3]), x(1), (1, 3), check_invariants=True),
    ],
)
@both_modes
def test_torchs_words_are_those_for_these_shapes_and_options(call, deferred):
    with pytest.raises((IndexError, RuntimeError)) as torchs:
        call()
    with pytest.raises(torchs.type, match=re.escape(str(torchs.value))), guard(deferred=deferred):
        call()


@pytest.mark.parametrize("name", [name for name, misuse in MISUSES.items() if misuse.silent])
def test_what_torch_lets_through_cannot_end_a_loop_over_a_sequence(name):
    assert not isinstance(fault_of(run, name, MISUSES[name].bad[0], "cpu"), IndexError)


def test_asking_for_torchs_words_writes_nothing_and_draws_nothing():
    values, before = x(3), torch.get_rng_state()
    fault_of(values.index_fill_, 0, tensor([0, 3]), 7)
    fault_of(values.bernoulli_, tensor([0.5, 0.5, 2]))
    assert_same((values, torch.get_rng_state()), (x(3), before))


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.repeat_interleave(tensor([2**40, 5 - 2**40]), output_size=5),
        lambda: F.embedding_bag(tensor([0, 1, 2]), x(5, 2), tensor([0, 2**40, 3])),
        lambda: torch.segment_reduce(x(5), "sum", lengths=tensor([2, 2**40]), unsafe=True),
        lambda: torch.segment_reduce(x(5), "sum", offsets=tensor([0, 2**40])),
        lambda: F.ctc_loss(x(6, 1, 4), tensor([[2**40]]), [6], [1]),
    ],
)
def test_a_kernel_that_would_leave_its_memory_is_not_asked(call):
    assert "torch's words" not in str(fault_of(call))


@pytest.mark.gpu
def test_code_that_caught_a_device_assert_catches_ours():
    assert isinstance(fault_of(run, "gather", 4, "cuda"), torch.AcceleratorError)


@every_misuse
def test_inference_mode_is_checked(name):
    with torch.inference_mode():
        error = fault_of(run, name, MISUSES[name].bad[0], "cpu")
    assert error.source == MISUSES[name].sentence.partition(":")[0]


def test_every_operator_in_the_table_has_a_misuse():
    tried = {misuse.sentence.partition(":")[0] for misuse in MISUSES.values()}
    assert [rule.op for rule in rules.RULES if tried.isdisjoint([rule.op, *rule.callers])] == []


@every_misuse
def test_the_tensors_that_matter_are_enough_to_find_the_fault_again(name):
    error = fault_of(run, name, MISUSES[name].bad[0], "cpu")
    call, kept = error.call, rules.values_that_matter(error.call)

    def blank(value):
        is_spare = isinstance(value, torch.Tensor) and not any(value is one for one in kept)
        return torch.zeros((), dtype=value.dtype).expand(value.shape) if is_spare else value

    finding = checking.check(Call(call.operator, tuple(map(blank, call.args)), call.kwargs), error.source)
    assert (finding.op, finding.value, finding.allowed) == (error.source, error.value, error.allowed)


BACKWARD = {
    "cross_entropy": lambda table, ids: F.cross_entropy(table[:2], ids),
    "cross_entropy of images": lambda table, ids: F.cross_entropy(
        table[:2, :, None, None], ids.view(2, 1, 1)
    ),
    "multi_margin_loss": lambda table, ids: F.multi_margin_loss(table[:2], ids),
    "multilabel_margin_loss": lambda table, ids: F.multilabel_margin_loss(table[0, :2], ids),
    "ctc_loss": lambda table, ids: F.ctc_loss(table[:, None], ids[None], [4], [2], blank=3),
    "embedding": lambda table, ids: F.embedding(ids, table),
    "sparse embedding": lambda table, ids: F.embedding(ids, table, sparse=True),
    "embedding_bag": lambda table, ids: F.embedding_bag(ids[None], table),
    "index": lambda table, ids: table[ids],
    "index_select": lambda table, ids: table.index_select(0, ids),
    "index_add": lambda table, ids: table.detach().index_add(0, ids, table[:2]),
    "gather": lambda table, ids: table.gather(0, ids[None]),
    "sparse gather": lambda table, ids: table.gather(0, ids[None], sparse_grad=True),
    "scatter": lambda table, ids: table.scatter(0, ids[None], 1.0),
    "take": lambda table, ids: table.take(ids),
    "max_unpool": lambda table, ids: F.max_unpool1d(table[:1, :2], ids[None], 2),
}


@pytest.mark.parametrize("name", BACKWARD)
@both_modes
def test_indices_overwritten_before_the_backward_pass_are_found(name, deferred, device):
    def step():
        ids = tensor([0, 1], device=device)
        loss = BACKWARD[name](x(4, 4).to(device).requires_grad_(), ids).sum()
        ids.data[1] = 99
        loss.backward()

    error = fault_of(step, deferred=deferred)
    assert (error.value, error.report["line"]) == (99, step.__code__.co_firstlineno + 4)
    assert error.report["backward"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: x(3, 0)[tensor([5])],
        lambda: x(3, 4)[tensor([5]), tensor([], dtype=torch.int64)],
        lambda: x(3, 4)[x(3) > 1, tensor([9])],
        lambda: x(3, 0).index_add(0, tensor([5]), x(1, 0)),
        lambda: tensor(2.0).gather(0, tensor(0)),
        lambda: F.nll_loss(x(2, 0), tensor([-100, -100]), reduction="sum"),
        lambda: F.embedding_bag(tensor([9]), x(3, 4), tensor([], dtype=torch.int64)),
        lambda: x(3, 4).T[:, ::2].bernoulli(generator=torch.Generator().manual_seed(1)),
    ],
)
@both_modes
def test_unusual_legal_calls_pass(call, deferred):
    with guard(deferred=deferred):
        guarded = call()
    assert_same(guarded, call())


@pytest.mark.parametrize(
    "call",
    [
        lambda: x(3, 4).gather(2, tensor([[9]])),
        lambda: x(3, 4).index_select(0, tensor([9.0])),
        lambda: x(3)[tensor([9]), tensor([9])],
        lambda: x(3, 4).masked_scatter_(x(5) > 0, x(1)),
        lambda: F.embedding(tensor([9]), x(3)),
        lambda: F.one_hot(tensor([9.0]), 3),
        lambda: F.ctc_loss(x(6, 2, 4), tensor([[9], [9]]), [6, 6], [1]),
        lambda: x(2, 2, 2).neg().multinomial(1),
        lambda: torch.segment_reduce(x(5), "sum"),
    ],
)
def test_mistakes_of_shape_and_type_keep_torchs_own_error(call):
    errors = []
    for context in (nullcontext(), guard(), guard(deferred=True)):
        with pytest.raises((IndexError, RuntimeError, ValueError)) as caught, context:
            call()
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1] == errors[2]


@both_modes
def test_an_index_into_nothing_is_raised_at_once(deferred, device):
    with guard(deferred=deferred), pytest.raises(IndexError, match=r"(?s)allows no value.*is empty"):
        torch.zeros(0, 4, device=device)[tensor([0], device=device)]


@pytest.mark.gpu
@both_modes
def test_indices_on_the_cpu_into_a_tensor_on_the_gpu(deferred):
    error = fault_of(lambda: x(3, 4).cuda()[tensor([0, 1]).cuda(), tensor([0, 4])], deferred=deferred)
    assert (error.argument, error.value) == ("indices[1]", 4)
