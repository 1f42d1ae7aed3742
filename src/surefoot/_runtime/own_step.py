"""Parts of a training step that its CUDA graph runs side by side. Small kernels leave most of a GPU idle."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.internals import tree_leaves

_MOST_BEHIND = 2  # Layers whose weights still lack their gradient. Each holds on to two maps.


class _Step:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self.behind: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()

    def catch_up(self, most: int) -> None:
        while len(self.behind) > most:
            self.stream.wait_event(self.behind.popleft()[0])


class _ThreadState(threading.local):
    step: _Step | None = None


_thread = _ThreadState()


@contextmanager
def own_step(device: torch.device) -> Iterator[None]:
    """Around the forward and backward pass of a lone process, in which only the weights' gradients matter."""
    _thread.step = step = _Step(torch.cuda.current_stream(device))
    try:
        yield
        step.catch_up(0)
    finally:
        _thread.step = None


def is_in_own_step() -> bool:
    return not torch.compiler.is_compiling() and _thread.step is not None and torch.is_grad_enabled()


def _captured_step() -> _Step | None:
    """None on a branch too."""
    if not (is_in_own_step() and (step := _thread.step) and torch.cuda.is_current_stream_capturing()):
        return None
    return step if torch.cuda.current_stream() == step.stream else None


@cache
def _stream(device: torch.device, name: str, urgent: bool, _predicts: bool = False) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-2 if urgent else 0)  # Other threads' streams have -1.


def fork(name: str, *, urgent: bool = True) -> Callable[..., Any]:
    """Returns a function from `work` and its inputs to `work(*inputs)`, which is to be called once.

    While a step is captured, that work and its gradient get the stream `name`, and wait for nothing that
    comes after this point. So its inputs must exist by now, and all else that it reads must outlive the step.
    Short work is `urgent`: its kernels go before those of the main line.
    """
    if (step := _captured_step()) is None:
        return _call
    main, side = step.stream, _stream(step.stream.device, name, urgent)
    side.wait_stream(main)

    def call(work: Callable[..., Any], *inputs: Any) -> Any:
        with torch.cuda.stream(side):
            result = work(*inputs)
        main.wait_stream(side)
        # Autograd frees what it saved when the host is done with it, and the other stream may not be.
        for tensors, stream in ((inputs, side), (result, main)):
            for tensor in tree_leaves(tensors):
                tensor.record_stream(stream)
        return result

    return call


def _call(work: Callable[..., Any], *inputs: Any) -> Any:
    return work(*inputs)


def started(name: str, work: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
    """Returns what gives `work(x)`. While a step or a prediction is captured, the stream `name` does that
    work beside all that is queued until then. It may share no weight with another stream."""
    predicts = not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and x.is_cuda
    if not (_captured_step() or (predicts and torch.cuda.is_current_stream_capturing())):
        result = work(x)
        return lambda: result
    main, side = torch.cuda.current_stream(), _stream(x.device, name, False, predicts)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result, done = work(x), side.record_event()
    x.record_stream(side)
    result.record_stream(main)

    def join() -> Tensor:
        main.wait_event(done)
        return result

    return join


def weights_aside(
    layer: Callable[..., Sequence[Any]],
    gradients: Callable[[Tensor, Tensor], Sequence[Tensor]],
    x: Tensor,
    *weights: Tensor,
) -> Sequence[Any]:
    """`layer(x, *weights)`. Nothing in backward waits for the weights' gradients, so a captured step gets
    them on another stream, from `gradients(gradient, x)` for the gradient of the first result."""
    if (step := _captured_step()) is None or not all(each.requires_grad for each in weights):
        return layer(x, *weights)
    maps = [x.detach()]
    # Autograd runs a node's backward on the stream of its forward, and orders the streams.
    with torch.cuda.stream(_stream(x.device, "weights", True)):
        token = _Weights.apply(step, maps, gradients, *weights)
    first, *others = layer(x, *(each.detach() for each in weights))
    return _Tap.apply(step, maps, token, first), *others


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, maps: list[Tensor], gradients: Any, *weights: Tensor) -> Tensor:
        ctx.step, ctx.maps, ctx.gradients = step, maps, gradients
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        maps, ctx.maps[:] = ctx.maps[::-1], []
        results = ctx.gradients(*maps)
        ctx.step.behind.append((torch.cuda.current_stream().record_event(), maps))
        return None, None, None, *results


class _Tap(torch.autograd.Function):
    """Hands the gradient over in a list. Autograd would keep it from being reused until the capture ends."""

    @staticmethod
    def forward(ctx: Any, step: _Step, maps: list[Tensor], token: Tensor, output: Tensor) -> Tensor:
        ctx.step, ctx.maps, ctx.dtype = step, maps, token.dtype
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.step.catch_up(_MOST_BEHIND - 1)
        ctx.maps.append(gradient := gradient.contiguous(memory_format=torch.channels_last))
        return None, None, gradient.new_empty(0, dtype=ctx.dtype), gradient
