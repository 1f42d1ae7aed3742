"""Replacing an attribute of somebody else's module or class for as long as tracing lasts."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


def replace(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    original = vars(owner).get(name, _ABSENT)

    def restore() -> None:
        if vars(owner).get(name) is not replacement:
            return  # Somebody has built on it since. It stays, and passes calls straight on.
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    undo.callback(restore)


def around(undo: ExitStack, owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Send calls of a function or method to `handler`, with the original as a first argument."""
    original = getattr(owner, name)

    def handled(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    replace(undo, owner, name, handled)
