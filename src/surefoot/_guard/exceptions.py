"""The guard's errors: each is an `InputError`, and also whatever torch would have raised in its place."""

import copyreg
from collections.abc import Iterable
from functools import cache
from typing import Any

from surefoot._guard.finding import Call
from surefoot.errors import InputError


class _Kind(type):
    """The type of classes that are made on demand. A DataLoader worker pickles its error's class."""


class GuardError(InputError):
    """An `InputError` that carries its report.

    DataLoader makes one anew from a worker's message, and that one has no report.
    """

    report: dict[str, Any] | None = None
    message: str | None = None
    call: Call | None = None

    def __str__(self) -> str:
        return self.message or super().__str__()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "call"}


def error_class(caught_as: Iterable[type[Exception]]) -> type[GuardError]:
    kinds = [GuardError, *dict.fromkeys(caught_as)]
    needed = [
        kind for kind in kinds if not any(issubclass(other, kind) for other in kinds if other is not kind)
    ]
    return _derive(*needed)


@cache
def _derive(*bases: type) -> Any:
    return _Kind("InputError", bases, {"__module__": "surefoot"})


copyreg.pickle(_Kind, lambda kind: (_derive, kind.__bases__))
