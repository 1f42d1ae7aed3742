"""`--trace`: who made a bad value, and which call a real GPU fault came from.

Every uncaught exception of a guarded script is offered to `explain`, so importing this package is cheap.
"""

from typing import TYPE_CHECKING

from surefoot._guard.trace.disguises import explain

if TYPE_CHECKING:
    from surefoot._guard.trace.tracer import Tracer

__all__ = ["explain", "start"]


def start() -> "Tracer":
    """Trace this thread, its backward passes, and the threads and forks that start from now on."""
    from surefoot._guard.trace.tracer import Tracer

    return Tracer()
