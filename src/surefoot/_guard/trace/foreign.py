"""Running code that is not torch's. It may use any stream, and write to any tensor that it is given."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from surefoot._guard import gpu
from surefoot._guard.sites import Mark, capture
from surefoot._guard.trace.faults import Blame
from surefoot._guard.trace.history import How, Write
from surefoot._guard.trace.measuring import Span, tensors_in, unobserved
from surefoot._guard.trace.notes import INT32_ELEMENTS
from surefoot._guard.trace.operators import Kind, Role
from surefoot._guard.trace.recorder import Input, Recorder


class _Innermost(threading.local):
    name: str | None = None


class ForeignCalls:
    def __init__(self, recorder: Recorder, blame: Blame) -> None:
        self._recorder, self._blame = recorder, blame
        self._innermost = _Innermost()

    @property
    def is_under_way(self) -> bool:
        return self._innermost.name is not None

    def run(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        library: str | None = None,
    ) -> Any:
        outer = self._innermost.name  # A call through `torch.ops` comes here again from the dispatcher.
        if name == outer or not self._blame.is_watching or gpu.is_capturing():
            return function(*args, **kwargs)
        self._innermost.name = name
        try:
            return self._run(name, partial(function, *args, **kwargs), (*args, *kwargs.values()), library)
        finally:
            self._innermost.name = outer

    def _run(self, name: str, launch: Callable[[], Any], given: Sequence[Any], library: str | None) -> Any:
        recorder, mark = self._recorder, capture()
        call = Write(name, mark)
        with unobserved():
            tensors = tensors_in(given)
            devices = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
            try:
                gpu.wait_for_everything(devices)
            except RuntimeError as error:
                self._blame.pin_on_earlier(error, call)
            recorder.notes.foreign_call(call, tensors, library)
            inputs, before = recorder.inputs(name, mark, tensors), recorder.spans(tensors)
            for (tensor, contents), span in zip(inputs, before, strict=True):
                if contents.latest.how is not How.ALLOCATED:
                    contents.notice(span)
                if tensor.numel() >= INT32_ELEMENTS:
                    recorder.notes.size(call, tensor)
        try:
            result = launch()
            if gpu.is_capturing():  # The call has begun a capture.
                return result
            gpu.wait_for_everything(devices)
        except Exception as error:
            with unobserved():
                self._blame.pin(error, call, tensors, foreign=True)
            raise
        with unobserved():
            try:
                gpu.raise_refused_launch()
            except RuntimeError as error:
                self._blame.pin_refusal(error, call, tensors)
            self._blame.last_sound = call
            self._record(name, mark, inputs, before, result)
        return result

    def _record(
        self, name: str, mark: Mark, inputs: list[Input], before: Sequence[Span | None], result: Any
    ) -> None:
        """It wrote what it returns, and those arguments whose range has changed."""
        recorder = self._recorder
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
