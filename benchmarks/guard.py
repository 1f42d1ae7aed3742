"""What the guard adds to a plain PyTorch training step, beside CUDA_LAUNCH_BLOCKING=1 and compute-sanitizer.

Each row has a process of its own, so that one which fails loses no other. They start together and are timed
in turn. A guarded process takes turns with and without the guard, as two processes can differ by more than
the smallest target.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import torch

from benchmarks import guard_worker
from benchmarks.measure import Table

MOST_TIMES_SLOWER = {"default": 1.15, "deferred": 1.03, "trace": 5}
SANITIZER = "compute-sanitizer"
MODES = ["plain", *MOST_TIMES_SLOWER, "CUDA_LAUNCH_BLOCKING=1", SANITIZER]
PATIENCE_SECONDS = 120
LEAST_SECONDS_TO_TIME = 10  # Even if another process used up the patience in warming up.


class Worker:
    """A process that leaves a file when it has done each stage, and waits for one before the next."""

    def __init__(self, model: str, mode: str, device: str) -> None:
        self.model, self.mode = model, mode
        self.failure: str | None = None
        self._folder = Path(tempfile.mkdtemp())
        self._process: subprocess.Popen[bytes] | None = None
        if mode == SANITIZER and not shutil.which(SANITIZER):
            self.failure = "not installed"
            return
        command = [sys.executable, "-m", guard_worker.__name__, model, mode, device, str(self._folder)]
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [SANITIZER, *command] if mode == SANITIZER else command,
                env=os.environ | {"CUDA_LAUNCH_BLOCKING": str(int(mode == "CUDA_LAUNCH_BLOCKING=1"))},
                cwd=Path(__file__).parents[1],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def begin(self, stage: str) -> None:
        (self._folder / f"begin-{stage}").touch()

    def finish(self, stage: str, deadline: float) -> dict[str, float]:
        """What the stage measured. After a failure, nothing."""
        answer = self._folder / stage
        while self._process and not self.failure:
            code = self._process.poll()
            if answer.exists():
                return json.loads(answer.read_text())
            if code is not None or time.monotonic() > deadline:
                self.failure = f"{'out of time' if code is None else f'exit code {code}'} in stage {stage}"
                self._stop()
                log = (self._folder / "log").read_text(errors="replace")
                print(f"{self.model}, {self.mode}: {self.failure}\n{log[-2000:]}", file=sys.stderr)
            time.sleep(guard_worker.POLL_SECONDS)
        return {}

    def close(self) -> None:
        self._stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _stop(self) -> None:
        if self._process and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def together(workers: Sequence[Worker], stage: str, deadline: float) -> None:
    for worker in workers:
        worker.begin(stage)
    for worker in workers:
        worker.finish(stage, deadline)


def time_in_turn(workers: Sequence[Worker], deadline: float, table: Table, plain: dict[str, float]) -> None:
    """`plain` keeps each model's unguarded time, for the modes that cannot be turned off in their process."""
    for worker in workers:
        worker.begin("time")
        times = worker.finish("time", max(deadline, time.monotonic() + LEAST_SECONDS_TO_TIME))
        most = MOST_TIMES_SLOWER.get(worker.mode)
        target = f"{most}" if most else ""
        if not times:
            needed = most is not None or worker.mode == "plain"
            table.add(worker.model, worker.mode, str(worker.failure), "", "", target, met=not needed)
            continue
        if worker.mode == "plain":
            plain[worker.model] = times["with"]
        without = times.get("without", plain.get(worker.model, float("nan")))
        ratio = times["with"] / without
        cells = f"{times['with']:.1f}", f"{without:.1f}", f"{ratio:.3f}"
        table.add(worker.model, worker.mode, *cells, target, met=most is None or ratio <= most)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=guard_worker.MODELS, default=list(guard_worker.MODELS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a tiny trial run")
    parser.add_argument("--sanitizer-seconds", type=float, default=25, help="how long to wait for its rows")
    arguments = parser.parse_args(words)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu makes a tiny trial run")

    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(Worker(model, mode, arguments.device)))
            for model in arguments.models
            for mode in sorted(set(arguments.modes), key=MODES.index)
        ]
        table = Table(
            *("Model", "Mode", "Step, ms", "Without it, ms", "Times slower", "Target"),
            hardware="CPU, with tiny models" if arguments.device == "cpu" else None,
        )
        plain: dict[str, float] = {}
        together(workers, "build", time.monotonic() + PATIENCE_SECONDS)
        # The sanitizer keeps the GPU busy for long, so it does not even warm up until the others are done.
        for sanitized, seconds in ((False, PATIENCE_SECONDS), (True, arguments.sanitizer_seconds)):
            group = [worker for worker in workers if (worker.mode == SANITIZER) == sanitized]
            deadline = time.monotonic() + seconds
            together(group, "warm", deadline)
            time_in_turn(group, deadline, table, plain)
    table.finish()


if __name__ == "__main__":
    main()
