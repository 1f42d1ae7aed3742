"""A branch of a CUDA graph, whose kernels fill the gaps that those of the main line leave."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

Result = TypeVar("Result")


def mark(tensor: torch.Tensor) -> torch.cuda.Event | None:
    """This point of a capture. There is none outside one, where branching would cost more than it saves."""
    if torch.compiler.is_compiling() or not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return torch.cuda.current_stream().record_event()


def branch(work: Callable[[], Result], start: torch.cuda.Event | None) -> Result:
    """`work()`, beside all that was queued since `start`. It may read only what was there before."""
    if start is None:
        return work()
    side = _stream_beside(main := torch.cuda.current_stream())
    side.wait_event(start)
    with torch.cuda.stream(side):
        result = work()
    main.wait_stream(side)
    return result


@cache
def _stream_beside(main: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(main.device, main.priority)  # Not one that another thread may be using.


@contextmanager
def lane(number: int) -> Iterator[torch.cuda.Stream]:
    """In a capture: an urgent stream that starts from this point. The caller must wait for it."""
    main = torch.cuda.current_stream()
    (side := _lane(main.device, number, threading.get_ident())).wait_stream(main)
    with torch.cuda.stream(side):
        yield side


@cache
def _lane(device: torch.device, _number: int, _thread: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-3)  # Nothing else takes streams of this priority.
