"""The guard's errors: each is an `InputError`, and also whatever torch would have raised in its place."""

import copyreg
import sys
from collections.abc import Iterable
from functools import cache
from types import TracebackType
from typing import Any

from surefoot._guard.finding import Call
from surefoot._guard.sources import is_guards
from surefoot.errors import InputError


class _Kind(type):
    """The type of classes that are made on demand. A DataLoader worker pickles its error's class."""


class GuardError(InputError):
    """An `InputError` that carries its report.

    DataLoader makes one anew from a worker's message, and that one has no report.
    """

    report: dict[str, Any] | None = None
    message: str | None = None
    torch_says: str | None = None
    call: Call | None = None

    def __str__(self) -> str:
        own = self.message or super().__str__()
        return f"{own}\n  in torch's words: {self.torch_says}" if self.torch_says else own

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "call"}


def error_class(caught_as: Iterable[type[Exception]]) -> type[GuardError]:
    kinds: list[type] = [GuardError, *dict.fromkeys(caught_as)]
    needed = [
        kind for kind in kinds if not any(issubclass(other, kind) for other in kinds if other is not kind)
    ]
    return _derive(*needed)


@cache
def _derive(*bases: type) -> Any:
    return _Kind("InputError", bases, {"__module__": "surefoot"})


copyreg.pickle(_Kind, lambda kind: (_derive, kind.__bases__))


def chain(error: BaseException | None) -> list[BaseException]:
    """An exception, and those that led to it."""
    causes: list[BaseException] = []
    while error is not None and not any(error is seen for seen in causes):
        causes.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return causes


def hide_guard_frames(error: BaseException) -> None:
    """Make tracebacks end at the caller's line, as they do without the guard. `python -X dev` keeps all."""
    if not sys.flags.dev_mode:
        for cause in chain(error):
            cause.__traceback__ = _without_guard(cause.__traceback__)


def _without_guard(trail: TracebackType | None) -> TracebackType | None:
    kept = []
    while trail is not None:
        if not is_guards(trail.tb_frame.f_code.co_filename):
            kept.append(trail)
        trail = trail.tb_next
    for entry in reversed(kept):
        trail = TracebackType(trail, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trail
