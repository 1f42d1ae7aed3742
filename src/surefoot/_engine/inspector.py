"""Checking each step a little after it was queued, so that the GPU never waits for the host."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot._engine.task import Batch
from surefoot._runtime.checks import DeferredChecks, Receipt
from surefoot.errors import InputError

_STEPS_IN_FLIGHT = 2


class _Queued(NamedTuple):
    step: int
    batch: Batch
    names: Sequence[str]
    values: Tensor
    receipt: Receipt
    arrived: torch.cuda.Event | None


class Inspector:
    """Keeps each step's batch until its values are known to be good.

    Args:
        blame: Given a faulty step, its batch and what went wrong, returns the error to raise.
    """

    def __init__(self, checks: DeferredChecks, blame: Callable[[int, Batch, InputError], InputError]) -> None:
        self._checks, self._blame = checks, blame
        self._queue: deque[_Queued] = deque()

    def add(self, step: int, batch: Batch, names: Sequence[str], values: Tensor) -> None:
        on_host = values.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if values.is_cuda else None
        self._queue.append(_Queued(step, batch, names, on_host, self._checks.flush(), arrived))

    def passed(self, *, everything: bool) -> Iterator[tuple[int, dict[str, float]]]:
        """The values of finished steps, in order. Raises at the first bad one."""
        while self._queue and (
            everything or not self._queue[0].arrived or len(self._queue) > _STEPS_IN_FLIGHT
        ):
            queued = self._queue.popleft()
            try:
                yield queued.step, _inspect(queued)
            except InputError as error:
                raise self._blame(queued.step, queued.batch, error) from None


def _inspect(queued: _Queued) -> dict[str, float]:
    queued.receipt.wait()
    if queued.arrived:
        queued.arrived.synchronize()
    values = dict(zip(queued.names, queued.values.tolist(), strict=True))
    for name in ("loss", "gradient_norm"):
        if not math.isfinite(values[name]):
            raise InputError(
                f"the {name.replace('_', ' ')} is not finite ({values[name]})",
                argument=name,
                value=values[name],
                hint="Lower lr or set clip_norm; if the same samples do it again, look at them.",
            )
    return values


def sample_at_fault(error: InputError, names: Sequence[str]) -> list[str]:
    """A line that names it, if the bad value's position does. A lone index is a row, not a sample."""
    position = error.position or ()
    return [f"That is in {names[position[0]]}."] if len(position) > 1 and position[0] < len(names) else []
