"""Marking every operator's call. A backward pass calls all of its operators from the same line."""

import threading
from types import FrameType

import torch
from torch.autograd.graph import _engine_run_backward

from surefoot._guard.sites import Mark, capture

_RUN_BACKWARD = _engine_run_backward.__code__
_autograd_node, _backward_pass = torch._C._current_autograd_node, torch._C._current_graph_task_id


class Marks(threading.local):
    _pass: int | None = None
    _first: Mark

    def mark(self, caller: FrameType | None) -> Mark:
        """`caller` is the Python frame that called the operator. Autograd's own threads have none."""
        if (caller is not None and caller.f_code is not _RUN_BACKWARD) or (node := _autograd_node()) is None:
            return capture()
        if self._pass != _backward_pass():
            self._first, self._pass = capture(), _backward_pass()
        return Mark(self._first.places, self._first.modules, node.name(), self._first.step)
