"""Doing the slow parts of a first launch side by side.

Triton hashes its own library, builds its driver with a C compiler, compiles each kernel, and builds a
launcher for each. All of those leave Python's lock free for most of their time.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, wraps
from importlib.util import find_spec
from threading import Thread, local
from typing import Any, ParamSpec, TypeVar

from surefoot._runtime.internals import triton_first_steps

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Held(local):
    """Under `compiled_together`, the launches that wait for their own kernel or for one ahead of them."""

    launches: list[Callable[[], None]] | None = None


held = _Held()
rehearsing_streams: set[Any] = set()  # On these a `RehearsedKernel` starts compiling, and does not run.


def in_background(work: Callable[..., Any], *arguments: Any) -> Thread:
    """For work that only fills Triton's caches. The launch does again what failed, and raises its error."""

    def run() -> None:
        with suppress(Exception):
            work(*arguments)

    (thread := Thread(target=run, name="surefoot-compiler")).start()
    return thread


def finish(threads: Sequence[Thread]) -> None:
    for thread in threads:
        thread.join()


@cache
def start_triton() -> list[Thread]:
    """Call it as soon as it is known that kernels will run on a GPU."""
    threads = [in_background(step) for step in triton_first_steps()] if find_spec("triton") else []
    if hasattr(os, "register_at_fork"):  # A forked loader would hold the C compiler's pipes open for ever.
        os.register_at_fork(before=lambda: finish(threads))
    return threads


def compiled_together(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Kernels that `function` is first to launch compile at once, and start in their order when it returns.

    So between its launches it may make tensors and views. Before it uses a kernel's result in any other way,
    it must call `release_launches`.
    """

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if held.launches is not None:
            return function(*arguments, **options)
        held.launches = []
        try:
            result = function(*arguments, **options)
            release_launches()
            return result
        finally:
            held.launches = None

    return call


def release_launches() -> None:
    if launches := held.launches:
        held.launches = None
        try:
            for launch in launches:
                launch()
        finally:
            held.launches = []
