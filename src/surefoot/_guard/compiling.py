"""The guard and `torch.compile`: say what cannot be seen, or turn it off. Neither imports the compiler."""

import sys
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from surefoot._guard.imports import when_imported
from surefoot._guard.state import rank
from surefoot._runtime.internals import COMPILER, compile_start_hook

NOTICE = (
    "surefoot: this program uses torch.compile. The guard cannot see the operators that it fuses, so a bad "
    "value there can still end in a device-side assert.\n"
    "  To check them too, run eagerly: surefoot run --eager, or surefoot.guard(eager=True)."
)


def watch(undo: ExitStack, *, eager: bool) -> None:
    prepare = _turn_off if eager else _tell_on_first_compile
    undo.callback(when_imported(COMPILER, lambda: prepare(undo)))


def _turn_off(undo: ExitStack) -> None:
    undo.enter_context(torch.compiler.set_stance("force_eager"))


def _tell_on_first_compile(undo: ExitStack) -> None:
    # Not a registered callback, because torch.compiler.reset() forgets those.
    handler, method = compile_start_hook()
    run_callbacks = getattr(handler, method)

    def tell_and_run(*arguments: Any) -> None:
        _tell()
        run_callbacks(*arguments)

    setattr(handler, method, tell_and_run)
    undo.callback(delattr, handler, method)


@cache
def _tell() -> None:
    if not rank():
        print(NOTICE, file=sys.stderr, flush=True)
