"""Deferred checks: when their errors come, what they hold meanwhile, and CUDA graphs."""

import multiprocessing
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from surefoot import InputError, guard
from surefoot._guard import deferred, interception, rules
from surefoot._guard.deferred import ledger
from surefoot._guard.finding import Call
from tests.guard.misuses import assert_same, x


def pick(table, ids):
    return table.index_select(0, ids)


PICK_LINE = pick.__code__.co_firstlineno + 1


@pytest.fixture(autouse=True)
def deferring():
    with guard(deferred=True):
        yield


def pending():
    with pytest.raises(InputError) as caught:
        deferred.raise_pending()
    return caught.value


def test_the_step_runs_on_a_harmless_copy_and_the_optimizer_never_starts(device):
    scores = x(3, 4).to(device).requires_grad_()
    labels, optimizer = tensor([1, 4, 2], device=device), torch.optim.SGD([scores], 1.0)
    loss = F.cross_entropy(scores, labels)
    loss.backward()
    with pytest.raises(InputError, match=r"cross_entropy: target\[1\] is 4") as caught:
        optimizer.step()
    assert caught.value.report["backward"] is None
    assert labels.tolist() == [1, 4, 2]
    assert_same(scores.detach().cpu(), x(3, 4))
    assert_same(loss, F.cross_entropy(scores, tensor([1, -100, 2], device=device)))
    optimizer.step()  # The same fault in the backward pass is not raised again.


def test_the_first_of_several_faults_is_raised_once(device):
    table = x(3).to(device)
    for ids in ([0], [1, 7, 8], [9]):
        pick(table, tensor(ids, device=device))
    error = pending()
    assert (error.value, error.position, error.report["line"]) == (7, (1,), PICK_LINE)
    pick(table, tensor([0], device=device))
    deferred.raise_pending()


def test_a_fault_that_cannot_wait_gives_way_to_an_earlier_one(device):
    source = x(2).to(device).requires_grad_()
    filled = x(3).to(device).masked_scatter(torch.ones(3, dtype=torch.bool, device=device), source)
    with pytest.raises(InputError, match="selects 3 elements") as caught:
        filled.sum().backward()
    assert caught.value.report["backward"] is None
    assert pending().problem == caught.value.problem


def test_a_tensor_that_was_reused_is_reported_as_it_was(device):
    ids = tensor([0, 5, 6], device=device)
    pick(x(3).to(device), ids)
    ids.fill_(9)
    error = pending()
    assert (error.value, error.position, error.call) == (5, (1,), None)
    assert error.hint.startswith("2 of 3 indices are out of range: ")


def test_only_checked_tensors_are_held_and_only_so_many(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_HELD_BYTES", 20)
    table, first, second = x(3), tensor([0, 5]), tensor([0, 6])
    pick(table, first), pick(table, second)
    held = [weakref.ref(one) for one in (table, first, second)]
    del table, first, second
    assert [reference() is not None for reference in held] == [False, True, False]
    assert pending().call.args[2].tolist() == [0, 5]


def test_a_program_with_no_optimizer_hears_of_it_and_keeps_a_bounded_ledger(monkeypatch, device):
    monkeypatch.setattr(ledger, "MOST_UNREAD", 5)
    monkeypatch.setattr(ledger, "_ledger", ledger._Ledger())
    table, ids = x(3).to(device), tensor([3], device=device)
    for _ in range(5):
        pick(table, ids)
    with pytest.raises(InputError):
        pick(table, ids)
    assert ledger._ledger.unread == []


def _in_child(results):
    deferred.raise_pending()
    try:
        pick(x(3), tensor([4]))
    except InputError as error:
        results.put(error.value)


def test_a_forked_worker_drops_its_parents_faults_and_raises_its_own_at_once():
    pick(x(3), tensor([3]))
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    worker = context.Process(target=_in_child, args=(results,), daemon=True)
    worker.start()
    assert results.get(timeout=60) == 4
    worker.join()
    assert pending().value == 3


def test_a_captured_check_keeps_its_first_fault_in_one_record(monkeypatch):
    """What a graph would replay is run again here, on the CPU."""
    monkeypatch.setattr(ledger, "_ledger", ledger._Ledger())
    ledger.prepare_capture(torch.device("cpu"))
    entry = rules.guarded()["aten.index_select.default"]
    for value in (0, 7, 65536):
        call = Call(entry.operator, (x(3), 0, tensor([value])), {})
        (constraint,) = entry.rule.constraints(entry.bind(call.args, {}))
        with monkeypatch.context() as patch:
            patch.setattr(ledger, "is_capturing", lambda: True)
            assert ledger.screen(entry, call, constraint).tolist() == [0]
            deferred.raise_pending()
        ledger.after_replay()
    assert len(ledger._ledger.captured[torch.device("cpu")].notes) == 1
    assert pending().value == 7
    ledger.after_replay()
    deferred.raise_pending()


@pytest.mark.gpu
def test_a_training_step_never_drains_the_gpu():
    model = torch.nn.Embedding(8, 8).cuda()
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.1), torch.arange(8, device="cuda")

    def backward():
        F.cross_entropy(model(ids), ids).backward()

    backward()
    optimizer.step()
    torch.cuda.synchronize()
    backward()
    torch.cuda._sleep(1_000_000_000)
    optimizer.step()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_check_on_a_busy_side_stream_is_waited_for():
    table, ids = x(3).cuda(), tensor([0], device="cuda")
    pick(table, ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        pick(table, ids + 5)
    assert pending().value == 5


def captured_pick():
    table, ids, graph = x(3).cuda(), tensor([0, 2], device="cuda"), torch.cuda.CUDAGraph()
    pick(table, ids)
    with torch.cuda.graph(graph):
        picked = pick(table, ids)
    return graph, table, ids, picked


@pytest.mark.gpu
def test_replays_of_a_graph_are_checked():
    graph, table, ids, picked = captured_pick()
    for value in (1, 7, 65536, 1):
        ids[1] = value
        graph.replay()
    error = pending()
    assert (error.value, error.position, error.report["line"]) == (7, (1,), PICK_LINE)
    graph.replay()
    deferred.raise_pending()
    assert_same(picked, table[:2])


@pytest.mark.gpu
def test_a_loop_of_nothing_but_replays_hears_of_it():
    graph, _table, ids, _picked = captured_pick()
    ids[0] = -1
    with pytest.raises(InputError, match=r"index\[0\] is -1"):
        for _ in range(ledger.MOST_UNREAD_REPLAYS + 1):
            graph.replay()
    assert pending().value == -1  # It interrupted a replay, so catching it there does not settle it.


@pytest.mark.gpu
def test_the_default_mode_lets_a_capture_through_and_says_so(capsys):
    interception._tell_of_capture.cache_clear()
    with guard():
        graph, table, _ids, picked = captured_pick()
        graph.replay()
    assert_same(picked, table[::2].contiguous())
    assert "--deferred" in capsys.readouterr().err
