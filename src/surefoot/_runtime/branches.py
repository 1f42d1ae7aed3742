"""Branches of a CUDA graph, whose kernels fill the gaps that those of the main line leave.

A branch takes memory that earlier branches have freed. So what they make has to live until the main line has
passed every mark from which a later one starts.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import cycle
from typing import TypeVar

import torch

Result = TypeVar("Result")
Mark = torch.cuda.Event | None

_STREAMS = 6


def mark(tensor: torch.Tensor) -> Mark:
    """This point of a capture. There is none outside one, where branching would cost more than it saves."""
    if torch.compiler.is_compiling() or not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return torch.cuda.current_stream().record_event()


def branch(work: Callable[[], Result], *after: Mark) -> tuple[Result, Mark]:
    """`work()` and its end. It waits only for these marks, and all that follows the call waits for it."""
    marks = [one for one in after if one is not None]
    if len(marks) < len(after):
        return work(), None
    side = next(_streams_beside(main := torch.cuda.current_stream()))
    for one in marks:
        side.wait_event(one)
    with torch.cuda.stream(side):
        result = work()
    main.wait_event(end := side.record_event())
    return result, end


@cache
def _streams_beside(main: torch.cuda.Stream) -> Iterator[torch.cuda.Stream]:
    return cycle([torch.cuda.Stream(main.device, priority=-2) for _ in range(_STREAMS)])
