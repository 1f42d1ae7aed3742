"""A deferred fault is never silent, whoever catches its error."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from surefoot import InputError, guard
from surefoot._guard.deferred import ledger


@pytest.fixture(autouse=True)
def short_ledger(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_UNREAD", 4)
    monkeypatch.setattr(ledger, "_ledger", ledger._Ledger())


def pick(index):
    return torch.arange(7)[torch.tensor([index])].item()


def pick_many():
    for _ in range(ledger.MOST_UNREAD + 1):
        yield pick(7)


class Items:
    def __getitem__(self, index):
        return pick(index)


class Lazy:
    @property
    def picked(self):
        try:
            return list(pick_many())
        except Exception as error:
            raise AttributeError from error


def by_except():
    with suppress(Exception):
        list(pick_many())


def by_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, pick_many())


def by_a_fault_that_cannot_wait():
    pick(7)
    with suppress(RuntimeError):
        torch.tensor([-1]).bincount()


def by_an_inner_guard():
    pick(7)
    with suppress(InputError), guard():
        pass
    with guard(deferred=True):
        pass


def test_a_loop_over_a_sequence_ends_where_it_should(capsys):
    with guard(deferred=True):
        assert list(Items()) == list(range(7))
    assert capsys.readouterr().err == ""


def test_a_late_error_does_not_pass_for_the_index_error_of_another_call():
    with pytest.raises(InputError, match="is 7") as caught, guard(deferred=True), suppress(IndexError):
        list(pick_many())
    assert not isinstance(caught.value, IndexError)
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize(
    "swallow",
    [by_except, by_thread, by_a_fault_that_cannot_wait, by_an_inner_guard, lambda: hasattr(Lazy(), "picked")],
)
def test_a_swallowed_error_is_raised_again_when_the_block_ends(swallow):
    ended = False
    with pytest.raises(InputError, match="is 7"), guard(deferred=True):
        swallow()
        ended = True
    assert ended
    with guard(deferred=True):
        pass


def test_a_swallowed_error_stops_the_next_step():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    with guard(deferred=True):
        by_except()
        with pytest.raises(InputError, match="is 7"):
            torch.optim.SGD([weight], 1.0).step()
    assert weight.item() == 1


def test_a_fault_caught_at_each_step_is_told_once(capsys, device):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    with guard(deferred=True):
        for _ in range(3):
            with suppress(Exception):
                torch.ones(3, device=device)[torch.tensor([3], device=device)]
                optimizer.step()
    assert capsys.readouterr().err.count("a deferred check failed. index: index[0] is 3") == 1
