"""Tells the ledger when a CUDA graph is captured or replayed, which the dispatcher never sees."""

from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch.cuda import CUDAGraph

from surefoot._guard.deferred import ledger


def watch_graphs(undo: ExitStack) -> None:
    begin, replay = CUDAGraph.capture_begin, CUDAGraph.replay

    @wraps(begin)
    def prepare_and_begin(graph: CUDAGraph, *args: Any, **kwargs: Any) -> None:
        ledger.prepare_capture(torch.device("cuda", torch.cuda.current_device()))
        begin(graph, *args, **kwargs)

    @wraps(replay)
    def replay_and_note(graph: CUDAGraph) -> None:
        ledger.before_replay()
        replay(graph)
        ledger.after_replay()

    for name, original, watched in (
        ("capture_begin", begin, prepare_and_begin),
        ("replay", replay, replay_and_note),
    ):
        setattr(CUDAGraph, name, watched)
        undo.callback(setattr, CUDAGraph, name, original)
