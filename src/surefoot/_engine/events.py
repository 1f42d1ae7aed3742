"""TensorBoard's event file. torch's writer works in a thread, which a full disk ends with a traceback."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]


class EventFile:
    """Scalars from `first_step` on. If it cannot be written, training goes on without it."""

    def __init__(self, folder: Path, first_step: int, warn: Callable[[str], None]) -> None:
        # TensorBoard reads files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}.surefoot"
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
        event.wall_time = time.time()
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            self._failed = True
            self._warn(f"{self._path} cannot be written ({error.strerror}); going on without TensorBoard")
