"""Marking every operator's call. A backward pass calls all of its operators from the same line."""

import threading
from types import FrameType

from surefoot._guard.sites import Mark, capture
from surefoot._runtime.internals import autograd_node, backward_pass, run_backward

_RUN_BACKWARD = run_backward.__code__


class Marks(threading.local):
    _pass: int | None = None
    _first: Mark

    def mark(self, caller: FrameType | None) -> Mark:
        """`caller` is the Python frame that called the operator. Autograd's own threads have none."""
        if (caller is not None and caller.f_code is not _RUN_BACKWARD) or (node := autograd_node()) is None:
            return capture()
        if self._pass != backward_pass():
            self._first, self._pass = capture(), backward_pass()
        return Mark(self._first.places, self._first.modules, node.name(), self._first.step)
