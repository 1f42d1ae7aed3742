"""A branch of a CUDA graph, whose kernels fill the gaps that those of the main line leave."""

from collections.abc import Callable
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
