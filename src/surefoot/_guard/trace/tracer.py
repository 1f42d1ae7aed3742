"""The tracer: it installs the watches, and answers a report's questions."""

import math
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from surefoot._guard import compiling
from surefoot._guard.finding import Finding
from surefoot._guard.imports import when_imported
from surefoot._guard.trace import workers
from surefoot._guard.trace.constants import constant_behind
from surefoot._guard.trace.extensions import Hooks
from surefoot._guard.trace.history import How, Write
from surefoot._guard.trace.measuring import tensors_in, unobserved
from surefoot._guard.trace.origins import Origin, makers, shown
from surefoot._guard.trace.patches import around
from surefoot._guard.trace.watcher import Watcher
from surefoot._runtime.internals import COMPILER, compiled_call_hook


class Tracer:
    """Traces this thread, its backward passes, and the threads and forks that start from now on."""

    def __init__(self) -> None:
        self._watcher = watcher = Watcher()
        self.history = watcher.recorder.history
        self._undo = undo = ExitStack()
        try:
            undo.callback(setattr, watcher.blame, "is_watching", False)
            compiling.watch(undo, eager=True)
            undo.callback(when_imported(COMPILER, self._tell_when_compiled_code_runs))
            Hooks(undo, watcher.foreign.run)
            workers.follow(undo, watcher)
            watcher.recorder.nans.watch_uses(undo)
            undo.enter_context(watcher)
        except BaseException:
            undo.close()
            raise

    def stop(self) -> None:
        self._undo.close()
        self.tell_of_unmasked_nans()

    def tell_of_unmasked_nans(self) -> None:
        self._watcher.recorder.nans.tell_unmasked()

    def notes(self) -> list[str]:
        self.tell_of_unmasked_nans()
        return list(self._watcher.recorder.notes.said)

    def origin(self, finding: Finding, culprit: Tensor | None) -> Origin | None:
        """Who made the finding's value in `culprit`. If that is a count or a sum, who made the tensor."""
        with unobserved():
            contents = self.history.of(culprit) if culprit is not None and tensors_in([culprit]) else None
            if culprit is None or contents is None:
                return None
            value = _as_stored(culprit, finding.value)
            if value is None:
                return Origin(finding.argument or "the tensor", contents.sources[-1])
            source, rivals = makers(contents, value)
            table = self._table(culprit)
        if math.isnan(value):
            return Origin("the NaN", source)
        site = source.write.site()
        is_made = source.write.how is How.MADE
        constant = constant_behind(site, value) if is_made else None
        last = contents.latest.site()  # A spawned worker collates under "<string>", which tells nothing.
        latest = contents.latest if is_made and str(last) != str(site) and last.file != "<string>" else None
        return Origin(f"the {shown(value)}", source, rivals, constant, latest, table)

    def _table(self, culprit: Tensor) -> tuple[list[int], Write] | None:
        """An index may be right and its table too small."""
        table = next(iter(self._watcher.running.args), None)
        if not isinstance(table, Parameter) or culprit.is_floating_point():
            return None
        contents = self.history.of(table)
        return (list(table.shape), contents.born) if contents and contents.born.how is not How.FOUND else None

    def _tell_when_compiled_code_runs(self) -> None:
        def tell(choose: Any, compiler: Any) -> Any:
            if compiler:
                self._watcher.recorder.notes.runs_eagerly()
            return choose(compiler)

        around(self._undo, *compiled_call_hook(), tell)


def _as_stored(tensor: Tensor, value: float | None) -> float | None:
    """The element of `tensor` that a finding quotes, which it may have rounded. None if there is none."""
    if value is None or not tensor.numel():
        return None
    found = tensor[tensor.isnan() if math.isnan(value) else tensor == value]
    return found.flatten()[0].item() if found.numel() else None
