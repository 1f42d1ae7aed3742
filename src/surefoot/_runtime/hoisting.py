"""Work that depends only on sizes and weights, which a CUDA graph that predicts need not repeat."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
Hoisted = dict[Hashable, Any]


class _ThreadState(threading.local):
    kept: Hoisted | None = None
    constants: Hoisted | None = None


_thread = _ThreadState()


def hoisted(make: Callable[..., Result], *key: Hashable) -> Result:
    """`make(*key)`, which the caller must not change. Within `keeping`, it is made only once."""
    return make(*key) if torch.compiler.is_compiling() else _once(_thread.kept, make, key)


def constant(make: Callable[..., Result], *key: Hashable) -> Result:
    """The same for what depends on no weight, which `keeping_constants` spares a training step."""
    return make(*key) if torch.compiler.is_compiling() else _once(_thread.constants, make, key)


def _once(kept: Hoisted | None, make: Callable[..., Result], key: tuple[Hashable, ...]) -> Result:
    if kept is None:
        return make(*key)
    if (make, key) not in kept:
        kept[make, key] = make(*key)
    return kept[make, key]


@contextmanager
def keeping_constants(kept: Hoisted | None) -> Iterator[None]:
    outer, _thread.constants = _thread.constants, kept
    try:
        yield
    finally:
        _thread.constants = outer


@contextmanager
def keeping(kept: Hoisted) -> Iterator[None]:
    """Fill `kept` in an eager call, then capture with it, and hold it for as long as the graph."""
    outer, _thread.kept = _thread.kept, kept
    try:
        yield
    finally:
        _thread.kept = outer
