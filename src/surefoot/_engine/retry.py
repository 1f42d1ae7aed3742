"""Reading again what failed for a moment, as on a network disk or while a file is being replaced."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from surefoot._engine.memory import causes, lack_of_memory
from surefoot._engine.terminal import Terminal
from surefoot.errors import InputError

T = TypeVar("T")

_PAUSES = (0.1, 0.4, 1.5, 4.0)  # seconds


def retrying(read: Callable[..., T], *arguments: Any) -> T:
    """`read(*arguments)`, tried a few times if a file fails it. It must start from scratch each time."""
    pauses, failure = list(_PAUSES), None
    while True:
        try:
            result = read(*arguments)
        except (InputError, OSError) as error:
            if not (pauses and _is_of_a_file(error)):
                raise
            failure = str(error).partition("\n")[0]
            time.sleep(pauses.pop(0))
        else:
            if failure:
                Terminal().warn(f"{failure}; a later try succeeded")
            return result


def _is_of_a_file(error: Exception) -> bool:
    """A file that is half written gives no OSError, but is named."""
    if lack_of_memory(error):
        return False
    names_a_file = os.path.exists(getattr(error, "source", None) or "")  # noqa: PTH110 (it never raises)
    return names_a_file or any(isinstance(one, OSError) for one in causes(error))
