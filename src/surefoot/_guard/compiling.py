"""The guard and `torch.compile`: say what cannot be seen, or turn it off. Neither imports the compiler."""

import sys
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from surefoot._guard.imports import when_imported
from surefoot._guard.state import rank

NOTICE = (
    "surefoot: this program uses torch.compile. The guard cannot see the operators that it fuses, so a bad "
    "value there can still end in a device-side assert.\n"
    "  To check them too, run eagerly: surefoot run --eager, or surefoot.guard(eager=True)."
)


def watch(undo: ExitStack, *, eager: bool) -> None:
    prepare = _turn_off if eager else _tell_on_first_compile
    undo.callback(when_imported("torch._dynamo", lambda: prepare(undo)))


def _turn_off(undo: ExitStack) -> None:
    undo.enter_context(torch.compiler.set_stance("force_eager"))


def _tell_on_first_compile(undo: ExitStack) -> None:
    # Not a registered callback, because torch.compiler.reset() forgets those.
    handler = sys.modules["torch._dynamo"].callback_handler
    run_callbacks = handler.run_start_callbacks

    def tell_and_run(*arguments: Any) -> None:
        _tell()
        run_callbacks(*arguments)

    handler.run_start_callbacks = tell_and_run
    undo.callback(delattr, handler, "run_start_callbacks")


@cache
def _tell() -> None:
    if not rank():
        print(NOTICE, file=sys.stderr, flush=True)
