"""Messages and progress bars, on standard error so that standard output stays free for results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from surefoot._spelling import spelt


def printable(text: str) -> str:
    """Spell out a name's escape codes, undecodable bytes, and letters that the terminal's encoding lacks."""
    text = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Expendable:
    """A stream whose failure loses only text. Ctrl-C also ends `| tee`, just before a run would save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Terminal:
    """Silent on all ranks but the main one."""

    def __init__(self, *, quiet: bool = False) -> None:
        stream = cast(TextIO, _Expendable(sys.stderr))
        self._console = Console(file=stream, quiet=quiet, highlight=False, soft_wrap=True)
        self.draws_bars = self._console.is_terminal and not quiet

    def say(self, text: str) -> None:
        self._console.print(Text(printable(spelt(text))))

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(("warning: ", "yellow"), printable(spelt(text))))

    @contextmanager
    def bar(self, title: str) -> Iterator[Callable[..., None]]:
        """Yields `update(done, total, note="")`. The bar goes when the block ends."""
        columns = (
            TextColumn(title, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(
            *columns, console=self._console, transient=True, disable=not self.draws_bars, refresh_per_second=4
        ) as progress:
            task = progress.add_task("", total=None)
            yield lambda done, total, note="": progress.update(
                task, completed=done, total=total, description=note
            )
