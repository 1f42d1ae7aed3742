"""The training loop."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import torch

from surefoot._engine.inspector import Inspector, sample_at_fault
from surefoot._engine.journal import Journal, Row
from surefoot._engine.loader import Batches, Loader
from surefoot._engine.memory import advising
from surefoot._engine.optimizer import Optimizer, learning_rate
from surefoot._engine.precision import uses_bf16
from surefoot._engine.report import write_report
from surefoot._engine.run_folder import RunFolder
from surefoot._engine.scores import Scores
from surefoot._engine.signals import Interrupted, noting_stop_signals, stopped_by, stopping_at_once
from surefoot._engine.stepper import Stepper, seed_step, training_stream
from surefoot._engine.task import Batch, Task
from surefoot._engine.terminal import Terminal
from surefoot._engine.weights import MODEL_PREFIX, OPTIMIZER_PREFIX, restore_weights
from surefoot._runtime.checks import deferred_checks
from surefoot._stored import Stored, save_json, save_tensors, writing
from surefoot._version import __version__
from surefoot.errors import InputError

_EVALUATIONS = 5
_LEAST_STEPS_BETWEEN_EVALUATIONS = 100
_SECONDS_BETWEEN_REPORTS = 120
_STEPS_TO_JUDGE_LOADING = 300


class Trainer:
    """Trains a task to its last step, from the start or from a checkpoint. Every rank runs one.

    Args:
        scoring_advice: What to change if scoring runs out of memory.
    """

    def __init__(
        self,
        task: Task,
        folder: RunFolder,
        checkpoint: Stored | None,
        terminal: Terminal,
        scoring_advice: str,
    ) -> None:
        self._scoring_advice = scoring_advice
        self._task, self._folder, self._terminal = task, folder, terminal
        self._settings, self._world = task.settings, task.world
        self._batches = Batches(task.data, task.settings, task.world)
        self._optimizer = Optimizer(task.model, task.settings, task.lr_scale)
        self._total = task.settings.total_steps(len(task.data))
        self._done, self._earlier_seconds = 0, 0.0
        self._history: list[Row] = []
        self._started = self._reported = time.perf_counter()
        if checkpoint:
            self._restore(checkpoint)

    def run(self, begin: Callable[[], None]) -> Scores | None:
        """The main rank calls `begin` once all settings have been accepted, before anything is written."""
        settings, world, steps = self._settings, self._world, range(self._done, self._total)
        self._terminal.say("\n".join(f"{name}: {fact}" for name, fact in self._facts().items()))
        with ExitStack() as stack:
            # Workers fork first, before this process has threads for logging and drawing.
            loader = stack.enter_context(closing(Loader(self._batches, steps, settings.workers, world)))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = settings.cudnn_benchmark
            stack.enter_context(training_stream(world.device))
            stepper = Stepper(
                self._task.model.train(), self._task.objective, self._optimizer, settings, world
            )
            stack.callback(stepper.close)
            world.from_main(begin)
            bar = stack.enter_context(self._terminal.bar("Training"))
            journal = Journal(
                self._history,
                steps,
                settings.batch_size,
                self._folder.tensorboard,
                world,
                self._terminal,
                bar,
            )
            signals = stack.enter_context(noting_stop_signals())
            self._loop(steps, loader, stepper, journal, signals)
            if world.is_main:
                save_tensors(self._folder.model, "model", self._header(), self._task.model.state_dict())
            return self._evaluate(journal, signals)

    def _loop(
        self, steps: range, loader: Loader, stepper: Stepper, journal: Journal, signals: list[int]
    ) -> None:
        if self._evaluation_due() and not journal.has_scores(self._done):
            self._evaluate(journal, signals)  # The checkpoint was saved just before it.
        with deferred_checks() as checks:
            inspector = Inspector(checks, self._blame)
            for step in steps:
                batch = loader.next()
                seed_step(self._settings.seed, step, self._world.device)
                try:
                    values = stepper(batch, learning_rate(self._settings, step, self._total))
                except InputError as error:
                    raise self._blame(step, batch, error) from None
                inspector.add(step, batch, stepper.names, values)

                done = self._done = step + 1
                last = done == self._total
                stopping = not last and self._world.any(bool(signals))
                evaluating = self._evaluation_due()
                # Scoring may outlast a scheduler's patience, or run out of memory, so it follows a save.
                saving = last or stopping or evaluating or done % self._settings.checkpoint_every == 0
                for passed, numbers in inspector.passed(everything=saving):
                    self._log(journal, passed, numbers)

                paused = time.perf_counter()
                if saving:
                    self._save_checkpoint()
                if stopping:
                    message = f"Stopped after step {done} and saved. Add --resume to go on."
                    raise Interrupted(message, signals[0] if signals else signal.SIGTERM)
                if evaluating:
                    self._evaluate(journal, signals)
                journal.skip_time(time.perf_counter() - paused)
                if done - steps.start == _STEPS_TO_JUDGE_LOADING:
                    self._warn_of_slow_loading(loader)

    def _evaluation_due(self) -> bool:
        """On the way, that is: the last step is always scored."""
        every = self._settings.eval_every
        if every is None:
            every = max(-(-self._total // _EVALUATIONS), _LEAST_STEPS_BETWEEN_EVALUATIONS)
        return every > 0 and 0 < self._done < self._total and self._done % every == 0

    def _log(self, journal: Journal, step: int, values: dict[str, float]) -> None:
        done = step + 1
        journal.add_step(done, {**values, "lr": learning_rate(self._settings, step, self._total)})
        if done % self._settings.log_every == 0 or done == self._total:
            journal.close_window(done)

    def _warn_of_slow_loading(self, loader: Loader) -> None:
        share = loader.seconds_waited / (time.perf_counter() - self._started)
        if share > 0.5:
            self._terminal.warn(
                f"{share:.0%} of the time went on waiting for data. Raise workers, or keep large images "
                "decoded on a fast disk with decoded_cache=FOLDER."
            )

    def _blame(self, step: int, batch: Batch, error: InputError) -> InputError:
        """Save a faulty step's batch, and add its samples to the error."""
        names = self._batches.names(step)
        path = self._folder.stopped_batch(step + 1, self._world.rank)
        header = {**self._header(), "step": step + 1, "samples": names, "error": str(error)}
        lines = [error.hint] if error.hint else []
        lines += sample_at_fault(error, names)
        lines.append(f"Training stopped at step {step + 1}, and saved no weights from it on.")
        lines.append(f"Its samples: {', '.join(dict.fromkeys(names))}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)  # Another machine may not have the folder.
            diverged = error.argument in ("loss", "gradient_norm") and self._optimizer.halted
            save_tensors(path, "batch", header, batch | self._weights() if diverged else batch)
            lines.append(f"The batch is in {path}, for `surefoot replay`.")
        except (InputError, OSError) as failure:
            lines.append(f"The batch could not be saved: {failure}")
        error.hint = "\n  ".join(lines)
        return error

    def _header(self) -> dict[str, Any]:
        return {**self._task.description(), "settings": asdict(self._settings), "step": self._done}

    def _weights(self) -> dict[str, torch.Tensor]:
        return {MODEL_PREFIX + key: value.cpu() for key, value in self._task.model.state_dict().items()}

    def _save_checkpoint(self) -> None:
        self._world.barrier()  # A rank whose step was bad never gets here.
        self._world.from_main(self._write_checkpoint)

    def _write_checkpoint(self) -> None:
        tensors = self._weights()
        tensors |= {OPTIMIZER_PREFIX + key: value.cpu() for key, value in self._optimizer.state().items()}
        for key, value in tensors.items():
            if not value.isfinite().all():
                error = InputError(f"{key} is not finite", hint="Lower lr or set clip_norm.")
                raise self._blame(self._done - 1, self._batches.load(self._done - 1), error)
        tensors["history"] = torch.frombuffer(
            bytearray(json.dumps(self._history).encode()), dtype=torch.uint8
        )
        self._folder.save_checkpoint(self._done, {**self._header(), "seconds": self._seconds()}, tensors)

    def _restore(self, checkpoint: Stored) -> None:
        self._done, self._earlier_seconds = checkpoint.header["step"], checkpoint.header["seconds"]
        if self._done > self._total:
            problem = f"is already at step {self._done}, past the {self._total} asked for"
            raise InputError(problem, source=self._folder.path, hint="Raise --steps, or leave it out.")
        restore_weights(self._task.model, checkpoint)
        self._optimizer.restore(checkpoint.under(OPTIMIZER_PREFIX))
        self._history = json.loads(checkpoint.tensors["history"].numpy().tobytes())
        self._terminal.say(f"Resuming after step {self._done}.")

    def _evaluate(self, journal: Journal, signals: list[int]) -> Scores | None:
        """It always follows a save, so a signal need not wait for its end."""
        saved = f"Step {self._done} is saved, but not scored."
        remark = f"{saved} Add --resume to go on."
        with stopping_at_once(remark), advising(f"{saved} {self._scoring_advice} Then add --resume."):
            if signals:
                raise stopped_by(signals[0], remark)
            return self._score(journal)

    def _score(self, journal: Journal) -> Scores | None:
        self._task.model.eval()
        torch.backends.cudnn.benchmark = False  # Whole images come in many sizes, and each would be tuned.
        scores = self._task.validate()
        if scores:
            journal.add_scores(self._done, scores)
        due = self._done == self._total or time.perf_counter() - self._reported > _SECONDS_BETWEEN_REPORTS
        self._world.from_main(lambda: self._write_results(scores) if due else None)
        torch.backends.cudnn.benchmark = self._settings.cudnn_benchmark
        self._task.model.train()
        return scores

    def _write_results(self, scores: Scores | None) -> None:
        if scores:
            save_json(self._folder.scores, "scores", {"step": self._done, "val": scores.to_json()})
        gallery = self._task.gallery()
        minutes, seconds = divmod(round(self._seconds()), 60)
        progress = {"Trained": f"{self._done:,} steps in {minutes} min {seconds} s", "Surefoot": __version__}
        with writing(self._folder.report):
            write_report(
                self._folder.report,
                title=f"{self._task.description()['model']}: {self._folder.path.resolve().name}",
                facts={**self._facts(), **progress},
                settings=asdict(self._settings),
                history=self._history,
                scores=scores,
                scores_title="Validation",
                pictures=gallery.pictures,
                picture_note=gallery.note,
                legend=gallery.legend,
            )
        self._reported = time.perf_counter()

    def _facts(self) -> dict[str, str]:
        precision = "bf16" if uses_bf16(self._settings.precision, self._world.device) else "float32"
        epochs = self._total * self._settings.batch_size / len(self._task.data)
        return {
            **self._task.facts(),
            "Plan": f"{self._total:,} steps of {self._settings.batch_size} ({epochs:,.1f} epochs)",
            "Hardware": f"{self._world.hardware}, {precision}",
        }

    def _seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._started
