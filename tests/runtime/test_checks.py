import pickle
import threading

import numpy as np
import pytest
import torch

from surefoot import InputError, deferred_checks, ops
from surefoot._runtime import faults


def loss_with(label, device):
    logits = torch.arange(12.0, device=device).view(1, 3, 2, 2).requires_grad_()
    target = torch.zeros(1, 4, 4, dtype=torch.int64, device=device)
    target[0, 2, 1:2].fill_(label)
    return ops.resize_cross_entropy(logits, target)


@pytest.mark.parametrize("value", [0, 150, -1, 2**63 - 1, -(2**63)])
def test_a_record_holds_any_value(value):
    record = torch.zeros(faults.WORDS, dtype=torch.int64)
    assert faults.decode(record.tolist()) is None
    faults.record_fault(record, np.array([False, True, True]), np.array([7, value, 9]))
    assert faults.decode(record.tolist()) == (1, value, 2)


def test_a_deferred_fault_is_harmless_and_raised_at_the_end(device):
    with pytest.raises(InputError, match=r"target\[0, 2, 1\] is 7"), deferred_checks():
        harmless = loss_with(7, device)
        loss_with(8, device)
    assert harmless == loss_with(255, device)


def test_wait_raises_each_fault_once(device):
    with deferred_checks() as checks:
        loss_with(7, device)
        with pytest.raises(InputError, match="is 7"):
            checks.wait()
        loss_with(1, device)


def test_a_receipt_covers_only_its_own_work(device):
    with deferred_checks() as checks:
        loss_with(1, device)
        good = checks.flush()
        loss_with(7, device)
        bad = checks.flush()
        good.wait()
        with pytest.raises(InputError, match="is 7"):
            bad.wait()


def test_a_long_block_reports_before_it_ends(device):
    with deferred_checks():
        loss_with(7, device)
        with pytest.raises(InputError, match="is 7"):
            for _ in range(1000):
                loss_with(1, device)


def test_an_inner_block_raises_at_its_own_end(device):
    with deferred_checks(), pytest.raises(InputError), deferred_checks():
        loss_with(7, device)


def test_another_error_is_not_hidden_and_checks_are_immediate_again(device):
    with pytest.raises(KeyError), deferred_checks():
        loss_with(7, device)
        raise KeyError
    with pytest.raises(InputError, match="is 8"):
        loss_with(8, device)


def test_other_threads_still_check_at_once():
    caught = []

    def work():
        with pytest.raises(InputError) as error:
            loss_with(7, "cpu")
        caught.append(error.value.value)

    with deferred_checks():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert caught == [7]


def test_checks_work_in_and_after_inference_mode(device):
    with torch.inference_mode(), pytest.raises(InputError):
        loss_with(7, device)
    with pytest.raises(InputError):
        loss_with(7, device)


def test_the_error_survives_pickling():
    error = InputError("bad", source="op", value=3, position=(1, 2), hint="fix it")
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.value, copy.position) == ("op: bad\n  fix it", 3, (1, 2))
    assert isinstance(copy, ValueError)


@pytest.mark.gpu
def test_deferred_checks_never_stall_the_gpu():
    loss_with(1, "cuda").backward()
    with deferred_checks():
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(200):
                loss_with(1, "cuda").backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_fault_in_a_graph_outlasts_later_replays():
    logits, target = (
        torch.randn(1, 3, 2, 2, device="cuda"),
        torch.zeros(1, 4, 4, dtype=torch.uint8, device="cuda"),
    )
    graph = torch.cuda.CUDAGraph()
    with deferred_checks() as checks:
        expected = ops.resize_cross_entropy(logits, target)
        with torch.cuda.graph(graph):
            loss = ops.resize_cross_entropy(logits, target)
        for label in (0, 9, 0):
            target[0, 3, 2] = label
            graph.replay()
        with pytest.raises(InputError, match=r"target\[0, 3, 2\] is 9"):
            checks.wait()
        graph.replay()
    assert loss == expected
