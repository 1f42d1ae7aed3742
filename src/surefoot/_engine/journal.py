"""A run's history, and its copies in TensorBoard and on the terminal."""

import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from surefoot._engine.scores import format_score, metric_title
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot.metrics import Scores

Row = dict[str, float]

_SECONDS_BETWEEN_LINES = 10


class Journal:
    """Averages the steps' values into rows. Steps are counted from 1 here: the number that are done.

    Attributes:
        history: The rows so far, such as `{"step": 20, "train/loss": 1.2}`.
    """

    def __init__(
        self,
        history: list[Row],
        steps: range,
        batch_size: int,
        tensorboard: Callable[[], Path],
        world: World,
        terminal: Terminal,
        update_bar: Callable[..., None],
    ) -> None:
        self.history = history
        self._total, self._batch_size = steps.stop, batch_size
        self._world, self._terminal, self._update_bar = world, terminal, update_bar
        self._events = EventFile(tensorboard, steps.start, terminal.warn) if world.is_main else None
        # The checkpoint's own step is logged afresh, as its scores may have come after the save.
        for row in self._rows_at(steps.start):
            self._send(row)
        self._window: list[Mapping[str, float]] = []
        self._window_opened = self._line_printed = time.perf_counter()
        self._note = ""

    def add_step(self, done: int, values: Mapping[str, float]) -> None:
        self._window.append(values)
        self._update_bar(done, self._total, self._note)

    def close_window(self, done: int) -> None:
        """Log the mean of the steps since the last call. All ranks call it together."""
        names = list(self._window[0])
        rows = [[values.get(name, math.nan) for name in names] for values in self._window]
        table = torch.tensor(rows, dtype=torch.float64)
        means = dict(zip(names, (self._world.sum(table.nanmean(0)) / self._world.size).tolist(), strict=True))
        now = time.perf_counter()
        means["samples_per_second"] = len(self._window) * self._batch_size / (now - self._window_opened)
        self._window, self._window_opened = [], now
        self._log(done, "train", means)

        speed = means["samples_per_second"]
        self._note = f"loss {means['loss']:.3f}, {speed:,.{2 if speed < 10 else 0}f} samples/s"
        self._update_bar(done, self._total, self._note)
        due = now - self._line_printed > _SECONDS_BETWEEN_LINES or done == self._total
        if due and not self._terminal.draws_bars:
            self._terminal.say(f"step {done}/{self._total}: {self._note}")
            self._line_printed = now

    def add_scores(self, done: int, scores: Scores, loss: float | None) -> None:
        self._log(done, "val", scores.summary | ({} if loss is None else {"loss": loss}))
        name, value = scores.headline
        self._terminal.say(f"step {done}/{self._total}: val {metric_title(name)} {format_score(value)}")

    def has_scores(self, done: int) -> bool:
        return any(key.startswith("val/") for row in self._rows_at(done) for key in row)

    def validations_since_best(self, name: str, first_row: int) -> int:
        """Of equal scores, the first is the best."""
        values = [row[f"val/{name}"] for row in self.history[first_row:] if f"val/{name}" in row]
        return len(values) - 1 - values.index(max(values))

    def skip_time(self, seconds: float) -> None:
        """Leave a pause for saving or scoring out of the training speed."""
        self._window_opened += seconds

    def _log(self, done: int, group: str, values: Mapping[str, float]) -> None:
        self.history.append({"step": done, **{f"{group}/{name}": value for name, value in values.items()}})
        self._send(self.history[-1])

    def _rows_at(self, done: int) -> list[Row]:
        return [row for row in self.history if row["step"] == done]

    def _send(self, row: Row) -> None:
        if self._events:
            self._events.add(int(row["step"]), {tag: value for tag, value in row.items() if tag != "step"})


class EventFile:
    """TensorBoard's scalars from `first_step` on. If they cannot be written, training goes on without.

    torch's writer works in a thread, which a full disk ends with a traceback.
    """

    def __init__(self, folder: Callable[[], Path], first_step: int, warn: Callable[[str], None]) -> None:
        # TensorBoard reads files in the order of their names.
        self._folder, self._name = folder, f"events.out.tfevents.{time.time():.6f}.{os.getpid()}.surefoot"
        self._warn, self._failed = warn, False
        self._append(Event(file_version="brain.Event:2"))
        # This hides what a killed run logged after its last checkpoint.
        self._append(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._append(Event(step=step, summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        if self._failed:
            return
        event.wall_time, path = time.time(), self._folder() / self._name  # A replacement moves.
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            self._failed = True
            self._warn(f"{path} cannot be written ({error.strerror}); going on without TensorBoard")
