"""Failures that end in a sentence and an exit code instead of a traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from surefoot._engine.signals import Interrupted
from surefoot.errors import InputError


@contextmanager
def exit_on_known_failures() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        _exit(f"error: {error}", 2)
    except Interrupted as stop:
        _exit(str(stop), stop.exit_code)
    except OSError as error:
        if error.filename is None:
            raise
        _exit(f"error: {error.filename}: {error.strerror}", 2)
    except RuntimeError as error:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(error, torch.OutOfMemoryError):
            raise
        advice = "In training, lower --batch-size or crop=. For large images, add inference=sliding."
        _exit(f"error: {'. '.join(str(error).split('. ')[:3])}\n  {advice}", 1)


def _exit(message: str, code: int) -> NoReturn:
    from surefoot._engine.terminal import printable

    rank = f"[rank {os.environ['RANK']}] " if int(os.environ.get("WORLD_SIZE", 1)) > 1 else ""
    print(rank + printable(message), file=sys.stderr, flush=True)
    raise SystemExit(code)
