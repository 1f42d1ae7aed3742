"""`with surefoot.guard():`: what it covers, when it raises, and what it leaves behind."""

import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from surefoot import InputError, guard
from surefoot._guard import compiling


def pick(index):
    return torch.ones(3).index_select(0, torch.tensor([index]))


def is_guarded():
    with pytest.raises((IndexError, RuntimeError)) as caught:
        pick(3)
    return isinstance(caught.value, InputError)


def test_guards_nest_and_leave_nothing_behind():
    block = guard()
    with block:
        with block, guard(trace=True):
            assert is_guarded()
        assert is_guarded()
    assert not is_guarded()


def test_it_decorates_a_function_and_covers_other_threads():
    with ThreadPoolExecutor(1) as pool:
        assert guard()(lambda: pool.submit(is_guarded).result())()
        assert not pool.submit(is_guarded).result()


def test_the_error_is_torchs_kind_too_and_survives_pickling():
    with pytest.raises(IndexError) as caught, guard():
        pick(7)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, InputError)
    assert isinstance(copy, IndexError)
    assert (copy.value, copy.position, str(copy)) == (7, (0,), str(caught.value))
    assert traceback.extract_tb(caught.tb)[-1].name == "pick"


def test_other_errors_pass_through_unchanged(tmp_path):
    with pytest.raises(KeyError) as caught, guard(report=tmp_path / "fault.json"):
        raise KeyError("mine")
    assert vars(caught.value) == {}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "step",
    [
        lambda optimizer, closure: (closure(), optimizer.step()),
        lambda optimizer, closure: (closure(), torch.compile(optimizer.step, backend="eager")()),
        lambda optimizer, closure: optimizer.step(closure),
        lambda optimizer, closure: optimizer.step(closure=closure),
    ],
    ids=["plain", "compiled", "closure", "named closure"],
)
def test_a_deferred_fault_is_raised_before_the_weights_change(step):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1.0)

    def closure():
        weight.index_select(0, torch.tensor([0, 3])).sum().backward()

    with pytest.raises(InputError, match="in closure"), guard(deferred=True):
        step(optimizer, closure)
    assert weight.tolist() == [1, 1, 1]


def test_a_deferred_fault_is_raised_when_the_block_ends():
    with pytest.raises(InputError, match="in pick"), guard(deferred=True):
        picked = pick(3)
    assert picked.shape == (1,)
    assert not is_guarded()


def test_a_deferred_fault_outranks_the_error_that_it_led_to():
    with pytest.raises(InputError) as caught, guard(deferred=True):
        pick(3)
        raise ZeroDivisionError
    assert isinstance(caught.value.__context__, ZeroDivisionError)


def test_an_interrupt_stays_an_interrupt_and_mentions_the_deferred_fault():
    with pytest.raises(KeyboardInterrupt) as caught, guard(deferred=True):
        pick(3)
        raise KeyboardInterrupt
    assert "index_select" in caught.value.__notes__[0]


def test_the_innermost_guard_says_whether_to_defer():
    with pytest.raises(InputError) as caught, guard(deferred=True):
        with guard():
            assert is_guarded()
        pick(5)
    assert caught.value.value == 5


def test_deferring_and_tracing_exclude_each_other():
    with pytest.raises(InputError, match="cannot be combined"):
        guard(deferred=True, trace=True)


def test_compiled_code_is_announced_once_and_eager_turns_it_off(capsys):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    double = torch.compile(lambda values: values * 2, backend=backend)
    compiling._tell.cache_clear()
    with guard(eager=True):
        double(torch.ones(2))
    assert (graphs, capsys.readouterr().err) == ([], "")
    with guard():
        assert double(torch.ones(2)).tolist() == [2, 2]
        double(torch.ones(2, 2))
    assert len(graphs) == 2
    assert capsys.readouterr().err.count("surefoot run --eager") == 1
