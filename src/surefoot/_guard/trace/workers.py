"""Following values through other threads, and out of a DataLoader's worker processes."""

import threading
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor

from surefoot._guard.state import state
from surefoot._guard.trace.history import Contents, Source, Write
from surefoot._guard.trace.measuring import tensors_in
from surefoot._guard.trace.patches import around
from surefoot._guard.trace.watcher import Watcher
from surefoot._runtime.internals import pop_mode, push_mode


def follow(undo: ExitStack, watcher: Watcher) -> None:
    def run_watched(run: Any, thread: threading.Thread) -> None:
        push_mode(watcher)  # A mode belongs to one thread.
        try:
            run(thread)
        finally:
            pop_mode()

    def reduce_with_history(tensor: Tensor) -> tuple[Any, ...]:
        contents = watcher.recorder.history.of(tensor) if tensors_in([tensor]) else None
        return reduce(tensor) if contents is None else (_rebuild, (*reduce(tensor), _portable(contents)))

    around(undo, threading.Thread, "_bootstrap_inner", run_watched)
    reduce = ForkingPickler._extra_reducers[Tensor]  # type: ignore[attr-defined]
    ForkingPickler.register(Tensor, reduce_with_history)
    undo.callback(ForkingPickler.register, Tensor, reduce)


def _rebuild(rebuild: Any, arguments: tuple[Any, ...], contents: Contents) -> Tensor:
    tensor = rebuild(*arguments)
    if state.tracer is not None:
        state.tracer.history.put(tensor, contents)
    return tensor


def _portable(contents: Contents) -> Contents:
    """With lines in place of code objects, which cannot be pickled. A worker counts no optimizer steps."""

    def write(each: Write) -> Write:
        return each._replace(where=replace(each.site(), step=0))

    def source(each: Source) -> Source:
        return Source(write(each.write), tuple(map(write, each.operands)))

    sources = tuple(map(source, contents.sources))
    nan, infinity = (each and source(each) for each in (contents.nan, contents.infinity))
    return Contents(write(contents.born), write(contents.latest), sources, nan, infinity)
