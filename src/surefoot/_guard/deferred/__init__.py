"""Checks that do not wait: the kernel gets a harmless copy of its values, and a fault is raised later."""

from surefoot._guard.deferred.graphs import watch_graphs
from surefoot._guard.deferred.ledger import (
    can_defer,
    forget,
    interrupt,
    is_capturing,
    raise_caught,
    raise_pending,
    screen,
)

__all__ = [
    "can_defer",
    "forget",
    "interrupt",
    "is_capturing",
    "raise_caught",
    "raise_pending",
    "screen",
    "watch_graphs",
]
