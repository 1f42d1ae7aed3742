"""Running each of torch's operators under watch: mark it, run it, wait for it, and record what it wrote.

This runs a thousand times a training step, so it counts microseconds.
"""

import sys
import threading
from typing import Any

from torch import Tensor

from surefoot._guard import gpu
from surefoot._guard.sites import Mark
from surefoot._guard.trace.faults import Blame
from surefoot._guard.trace.foreign import ForeignCalls
from surefoot._guard.trace.history import How, Write, has_nan
from surefoot._guard.trace.marks import Marks
from surefoot._guard.trace.measuring import tensors_in, unobserved
from surefoot._guard.trace.operators import Kind, Role, kind_of, pick
from surefoot._guard.trace.recorder import Recorder
from surefoot._runtime.internals import EagerMode, no_subclass_hooks
from surefoot._runtime.pinned import wait_for_stream

_MOST_MEASURED_IN_A_LIST = 8
_IGNORED, _FOREIGN, _COMPUTES, _MOVES = Role.IGNORED, Role.FOREIGN, Role.COMPUTES, Role.MOVES


class _Running(threading.local):
    args: tuple[Any, ...] = ()


class Watcher(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.recorder, self.blame, self.running = Recorder(), Blame(), _Running()
        self.foreign = ForeignCalls(self.recorder, self.blame)
        self._marks = Marks()
        self._kinds: dict[Any, Kind] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (kind := self._kinds.get(func)) is None:
            kind = self._kinds[func] = kind_of(func)
        if kind.role is _IGNORED or not self.blame.is_watching:
            result = kind.run(*args, **kwargs)
            if type(result) is float and result != result and self.blame.is_watching:  # From `item`.
                self.recorder.nans.used(args)
            return result
        if kind.role is _FOREIGN:
            return self.foreign.run(kind.name, kind.run, args, kwargs)
        mark = self._marks.mark(sys._getframe().f_back)
        self.running.args = args
        try:
            if kind.role is _MOVES or (kind.role is _COMPUTES and not self._is_bulk(args)):
                return self._measured(kind, mark, args, kwargs)
            return self._unmeasured(kind, mark, args, kwargs)
        except RuntimeError as error:
            if not self.foreign.is_under_way:  # An extension's own operators meet its kernel's fault first.
                with unobserved():
                    self.blame.pin(error, Write(kind.name, mark), tensors_in(args), foreign=False)
            raise
        finally:
            self.running.args = ()

    def _is_bulk(self, args: tuple[Any, ...]) -> bool:
        """An optimizer's lists are too long to measure at each step. Their NaN shows in the next operator."""
        is_long = bool(args) and type(args[0]) is list and len(args[0]) > _MOST_MEASURED_IN_A_LIST
        return is_long and isinstance(args[0][0], Tensor) and not self.recorder.is_wary

    def _unmeasured(self, kind: Kind, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = kind.run(*args, **kwargs)
        write = Write(kind.name, mark, None, How.ALLOCATED if kind.role is Role.ALLOCATES else How.MADE)
        with no_subclass_hooks():
            outputs = tensors_in(pick(kind.writes, args, kwargs) or (result,))
            self.recorder.unmeasured(write, outputs)
            if kind.role is _COMPUTES:
                self._wait(write, outputs[:1])
        return result

    def _measured(self, kind: Kind, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        with no_subclass_hooks():
            inputs = recorder.inputs(kind.name, mark, tensors_in(pick(kind.reads, args, kwargs)))
        result = kind.run(*args, **kwargs)
        with no_subclass_hooks():
            outputs = tensors_in((result,))
            if recorder.nans.unmasked:
                recorder.nans.excuse(kind.name, args)
            if kind.is_copy and len(inputs) == len(outputs) == 1:
                write = Write(kind.name, mark)
                if recorder.cast(write, outputs[0], inputs[0]):
                    self._wait(write, outputs)
                    return result
            changed = tensors_in(pick(kind.writes, args, kwargs)) if kind.writes else []
            if changed:
                outputs = list({id(tensor): tensor for tensor in outputs + changed}.values())
            elif kind.may_alias:
                outputs = [tensor for tensor in outputs if recorder.history.of(tensor) is None]
            spans = recorder.spans(outputs)
            write = Write(kind.name, mark, spans[0] if spans else None)
            if write.span and outputs[0].is_cuda:  # Fetching the measurement has waited.
                self.blame.last_sound = write
            elif gpu.in_use():
                self._wait(write, [*outputs, *(tensor for tensor, _ in inputs)])
            if kind.role is _COMPUTES and len(outputs) == 1 and recorder.ordinary(write, outputs[0], inputs):
                return result
            has_statistics = kind.statistics and has_nan(write.span)
            statistics = tensors_in(pick(kind.statistics, args, kwargs)) if has_statistics else []
            fillers = pick(kind.fillers, args, kwargs) if kind.fillers else ()
            written = list(zip(outputs, spans, strict=True))
            recorder.outputs(kind, mark, written, inputs, changed + statistics, fillers)
            if statistics:
                recorder.running_statistics(statistics, outputs[0])
        return result

    def _wait(self, call: Write, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_cuda and not gpu.is_capturing():
                wait_for_stream(tensor.get_device())
                self.blame.last_sound = call
                return
