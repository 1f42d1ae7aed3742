"""Turning Ctrl-C, a scheduler's SIGTERM and a closed terminal into an orderly stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from surefoot._spelling import spelt

STOP_SIGNALS = tuple(one for one in signal.Signals if one.name in ("SIGINT", "SIGTERM", "SIGHUP"))
_ON_FIRST_CTRL_C = b"\nSaving after this step. Another Ctrl-C stops at once.\n"
_ON_SECOND_CTRL_C = "Stopped at once. Add --resume to go on from the last checkpoint."


class Interrupted(BaseException):
    """A signal asked for a stop. As with `KeyboardInterrupt`, `except Exception` must not swallow it."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(spelt(message))
        self.exit_code = 128 + signal_number


class RankError(RuntimeError):
    """Another rank has failed, and this one stops with it."""


@contextmanager
def noting_stop_signals() -> Iterator[list[int]]:
    """Yields the list of signals received. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT and received:
            raise Interrupted(_ON_SECOND_CTRL_C, number)
        received.append(number)
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, _ON_FIRST_CTRL_C)  # The signal may have come in the middle of a `print`.

    with _handling(STOP_SIGNALS, note):
        yield received


@contextmanager
def stopping_at_once(remark: str = "", numbers: Sequence[int] = STOP_SIGNALS) -> Iterator[None]:
    """Raise `Interrupted` wherever a signal finds the block, so that it tidies up after itself."""

    def stop(number: int) -> None:
        raise stopped_by(number, remark)

    with _handling(numbers, stop):
        yield


def stopped_by(number: int, remark: str = "") -> Interrupted:
    name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
    return Interrupted(f"Stopped by {name}. {remark}".strip(), number)


@contextmanager
def _handling(numbers: Sequence[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Signals that are ignored, as under `nohup`, stay so."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {
        number: signal.signal(number, lambda received, _frame: handle(received))
        for number in numbers
        if in_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
