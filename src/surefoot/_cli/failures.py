"""Failures that end in a sentence and an exit code instead of a traceback."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from surefoot._engine.signals import Interrupted
from surefoot._engine.terminal import printable
from surefoot.errors import InputError

_LOST_WORKER = re.compile(r"DataLoader worker \(pid|</torch_")  # The second names a block of shared memory.
_LOST_RANK = re.compile(r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited")


@contextmanager
def exit_on_known_failures() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        _exit(f"error: {error}", 2)
    except Interrupted as stop:
        _exit(str(stop), stop.exit_code)
    except (OSError, RuntimeError, MemoryError) as error:
        if not (explained := _explain(error)):
            raise
        _exit(f"error: {explained[0]}", explained[1])


def _explain(error: Exception) -> tuple[str, int] | None:
    """A message and an exit code. torch tells these faults apart by their text alone."""
    text = str(error).strip()
    if isinstance(error, OSError):
        if error.filename is not None:
            return f"{error.filename}: {error.strerror}", 2
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"the results cannot be written: {error.strerror}\n  Free some space, or change --out.", 2
    if _LOST_WORKER.search(text):
        advice = "Memory or /dev/shm may be full. Lower workers=, then go on with --resume."
        return f"a loader worker failed: {_last_line(text)}\n  {advice}", 1
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        advice = "In training, lower --batch-size or crop=. For large images, set inference=sliding or tile=."
        return f"out of memory: {'. '.join(text.split('. ')[:3]) or 'an allocation failed'}\n  {advice}", 1
    if _is_one_of_ranks() and _LOST_RANK.search(text):
        advice = "Its own output says why. Go on with --resume."
        return f"another rank has stopped or cannot be reached\n  {advice}", 1
    return None


def _last_line(text: str) -> str:
    return text.rpartition("\n")[2].partition(". ")[0]


def _is_one_of_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def _exit(message: str, code: int) -> NoReturn:
    rank = f"[rank {os.environ['RANK']}] " if _is_one_of_ranks() else ""
    print(rank + printable(message), file=sys.stderr, flush=True)
    raise SystemExit(code)
