"""The least and greatest value of tensors. It is the tracer's only extra kernel, and its wait for the GPU."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.internals import has_storage, no_subclass_hooks, unseen_by_modes
from surefoot._runtime.pinned import view_of_pinned, wait_for_stream

Span = tuple[float, float]  # Both are NaN if any value is.

_DTYPES = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_SLOTS, _SLOT_BYTES = 8, 16
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep the tracer's own operators from autograd, from subclasses and from every mode, its own too."""
    with no_subclass_hooks(), unseen_by_modes(), torch.no_grad():
        yield


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The dense tensors with memory of their own among `values` and the lists in it."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if (
                type(value).__torch_dispatch__ is _PLAIN_DISPATCH
                and (value.is_cuda or value.is_cpu)
                and has_storage(value)
                and not value.is_nested
            ):
                found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def fills_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def whole_storage(tensor: Tensor) -> Tensor:
    with unseen_by_modes():
        return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


class _Board:
    """Where one device leaves its answers, so that nothing is allocated or copied."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = device.index if device.type == "cuda" else None
        with torch.inference_mode(False):
            self.fetched = torch.empty(
                (_SLOTS, _SLOT_BYTES), dtype=torch.uint8, device="cpu", pin_memory=self.gpu is not None
            )
            self.written = self.fetched if self.gpu is None else view_of_pinned(self.fetched, device)
        self.slots: dict[tuple[int, torch.dtype], tuple[tuple[Tensor, ...], Tensor]] = {}

    def ask(self, number: int, tensor: Tensor) -> Tensor:
        """Start measuring, and return the pair that will hold the answer after `fetch`."""
        if (slot := self.slots.get((number, tensor.dtype))) is None:
            with torch.inference_mode(False):
                written, fetched = (
                    row[number].view(tensor.dtype)[:2] for row in (self.written, self.fetched)
                )
                slot = self.slots[number, tensor.dtype] = (written[0], written[1]), fetched
        if not tensor.is_contiguous() and fills_storage(tensor):
            tensor = whole_storage(tensor)  # aminmax would copy it.
        torch.aminmax(tensor, out=slot[0])
        return slot[1]

    def fetch(self) -> None:
        if self.gpu is not None:
            wait_for_stream(self.gpu)


class _Boards(threading.local):
    def __init__(self) -> None:
        self.of_device: dict[int, _Board] = {}

    def of(self, tensor: Tensor) -> _Board:
        if (board := self.of_device.get(tensor.get_device())) is None:
            board = self.of_device[tensor.get_device()] = _Board(tensor.device)
        return board


_boards = _Boards()


def measure(tensors: Sequence[Tensor]) -> list[Span | None]:
    """None for a tensor that is empty or has no order. Call it with gradients off."""
    if len(tensors) == 1 and (tensor := tensors[0]).dtype in _DTYPES and tensor.numel():  # Most calls.
        with unseen_by_modes():
            board = _boards.of(tensor)
            answer = board.ask(0, tensor)
            board.fetch()
            low, high = answer.tolist()
        return [(low, high)]
    if len(tensors) > _SLOTS:
        return [span for at in range(0, len(tensors), _SLOTS) for span in measure(tensors[at : at + _SLOTS])]
    used = set()
    answers: list[Any] = [None] * len(tensors)
    with unseen_by_modes():
        for number, tensor in enumerate(tensors):
            if tensor.dtype in _DTYPES and tensor.numel():
                used.add(board := _boards.of(tensor))
                answers[number] = board.ask(number, tensor)
        for board in used:
            board.fetch()
        return [None if answer is None else tuple(answer.tolist()) for answer in answers]
