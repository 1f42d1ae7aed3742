"""Running one call under watch: mark it, run it, wait for it, and record what it wrote."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot._guard.sites import Mark, capture
from surefoot._guard.trace import gpu
from surefoot._guard.trace.faults import Blame
from surefoot._guard.trace.history import How, Write
from surefoot._guard.trace.measuring import Span, tensors_in, unseen_by_modes
from surefoot._guard.trace.notes import INT32_ELEMENTS
from surefoot._guard.trace.operators import Kind, Role, kind_of, pick
from surefoot._guard.trace.recorder import Input, Recorder

_MOST_MEASURED_IN_A_LIST = 8
_no_subclass_hooks = torch._C.DisableTorchFunction


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep the tracer's own operators from autograd, from subclasses and from every mode, its own too."""
    with _no_subclass_hooks(), unseen_by_modes(), torch.no_grad():
        yield


class _Running(threading.local):
    args: tuple[Any, ...] = ()


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.recorder = Recorder()
        self.blame = Blame()
        self.running = _Running()
        self.is_on = True  # Threads keep the mode after tracing has stopped.
        self._kinds: dict[Any, Kind] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The compiler is off while tracing, and shielding from it would import it.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (kind := self._kinds.get(func)) is None:
            kind = self._kinds[func] = kind_of(func)
        if kind.role is Role.IGNORED or not self.is_on or self.blame.is_lost:
            return func(*args, **kwargs)
        if kind.role is Role.FOREIGN:
            return self.foreign(kind.name, func, args, kwargs)
        mark = capture()
        try:
            return self._operator(kind, mark, func, args, kwargs)
        except RuntimeError as error:
            with unobserved():
                self.blame.pin(error, Write(kind.name, mark), tensors_in(args), foreign=False)
            raise
        finally:
            self.running.args = ()

    def _operator(
        self, kind: Kind, mark: Mark, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recorder = self.recorder
        # An optimizer's lists are too long to measure at every step. Their NaN shows in the next operator.
        is_bulk = kind.role is Role.COMPUTES and _is_long_list(args) and not recorder.is_wary
        is_measured = kind.role in (Role.COMPUTES, Role.MOVES) and not is_bulk
        inputs: list[Input] = []
        if is_measured:
            with _no_subclass_hooks():
                inputs = recorder.inputs(kind.name, mark, tensors_in(pick(kind.reads, args, kwargs)))
        self.running.args = args
        result = func(*args, **kwargs)
        with _no_subclass_hooks():
            changed = tensors_in(pick(kind.writes, args, kwargs)) if kind.writes else []
            outputs = tensors_in((result,))
            if changed:
                outputs = list({id(tensor): tensor for tensor in outputs + changed}.values())
            elif kind.may_alias:
                outputs = [tensor for tensor in outputs if recorder.history.of(tensor) is None]
            if not is_measured:
                how = How.ALLOCATED if kind.role is Role.ALLOCATES else How.MADE
                recorder.unmeasured(Write(kind.name, mark, None, how), outputs)
                if is_bulk:
                    self._wait(kind, mark, outputs[:1], [None], [])
                return result
            spans = recorder.spans(outputs)
            self._wait(kind, mark, outputs, spans, inputs)
            statistics = tensors_in(pick(kind.statistics, args, kwargs)) if kind.statistics else []
            fillers = [each for each in pick(kind.fillers, args, kwargs) if type(each) in (int, float)]
            written = list(zip(outputs, spans, strict=True))
            nan = recorder.outputs(kind, mark, written, inputs, changed=changed + statistics, fillers=fillers)
            for tensor in statistics if nan else ():
                if (contents := recorder.history.of(tensor)) and tensor.isnan().any():
                    contents.nan = nan
        return result

    def _wait(
        self, kind: Kind, mark: Mark, outputs: list[Tensor], spans: Sequence[Span | None], inputs: list[Input]
    ) -> None:
        """Fetching a measurement has waited already. Other calls on a GPU are waited for here."""
        if not (outputs and outputs[0].is_cuda and spans[0]):
            used = (tensor for tensor in (*outputs, *(pair[0] for pair in inputs)) if tensor.is_cuda)
            if (tensor := next(used, None)) is None or gpu.is_capturing():
                return
            gpu.wait_for_stream(tensor.get_device())
        self.blame.last_sound = Write(kind.name, mark)

    def foreign(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        library: str | None = None,
    ) -> Any:
        """Run code that is not torch's. It may use any stream, and write to any tensor that it is given."""
        if not self.is_on or self.blame.is_lost or gpu.is_capturing():
            return function(*args, **kwargs)
        recorder, mark = self.recorder, capture()
        call = Write(name, mark)
        with unobserved():
            tensors = tensors_in((*args, *kwargs.values()))
            devices = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
            try:
                gpu.wait_for_everything(devices)
            except RuntimeError as error:
                self.blame.pin_on_earlier(error, call)
            recorder.notes.foreign_call(call, tensors, library)
            inputs, before = recorder.inputs(name, mark, tensors), recorder.spans(tensors)
            for (tensor, contents), span in zip(inputs, before, strict=True):
                if contents.latest.how is not How.ALLOCATED:
                    contents.notice(span)
                if tensor.numel() >= INT32_ELEMENTS:
                    recorder.notes.size(call, tensor)
        try:
            result = function(*args, **kwargs)
            if gpu.is_capturing():  # The call has begun a capture.
                return result
            gpu.wait_for_everything(devices)
        except Exception as error:
            with unobserved():
                self.blame.pin(error, call, tensors, foreign=True)
            raise
        with unobserved():
            try:
                gpu.raise_refused_launch()
            except RuntimeError as error:
                self.blame.pin_refusal(error, call, tensors)
            self.blame.last_sound = call
            self._record_foreign(name, mark, inputs, before, result)
        return result

    def _record_foreign(
        self, name: str, mark: Mark, inputs: list[Input], before: Sequence[Span | None], result: Any
    ) -> None:
        """It wrote what it returns, and those arguments whose range has changed."""
        recorder = self.recorder
        given = [tensor for tensor, _ in inputs]
        storages = {id(tensor.untyped_storage()) for tensor in given}
        returned = [
            tensor for tensor in tensors_in((result,)) if id(tensor.untyped_storage()) not in storages
        ]
        written = list(zip(returned, recorder.spans(returned), strict=True))
        read = []
        for (tensor, contents), old, new in zip(inputs, before, recorder.spans(given), strict=True):
            is_blank = contents.latest.how is How.ALLOCATED
            if is_blank or repr(old) != repr(new):  # As text, NaN equals NaN.
                written.append((tensor, new))
            if not is_blank:
                read.append((tensor, contents))
        recorder.outputs(Kind(name, Role.FOREIGN), mark, written, read, changed=given)


def _is_long_list(args: tuple[Any, ...]) -> bool:
    return bool(args) and type(args[0]) is list and len(args[0]) > _MOST_MEASURED_IN_A_LIST
