"""A file that fails for a moment is read again, and an error that spares the weights loses no step."""

from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from surefoot import InputError
from surefoot._engine import retry
from surefoot._engine.buffer_backup import BufferBackup
from surefoot._engine.inference import Evaluation
from surefoot._engine.optimizer import MovingAverage
from surefoot._engine.stepper import Stepper
from surefoot._engine.trainer import Trainer
from surefoot._tasks.jobs import TASKS
from tests.cli.program import assert_same_weights, history, read_json, saved_steps, surefoot
from tests.engine import tiny
from tests.engine.tiny import COMMANDS

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def data(tmp_path):
    return tiny.dataset(tmp_path / "data")


def losses(run):
    return [row.get("train/loss") for row in history(run)]


def spoil_until_a_pause(path, spoil, monkeypatch):
    """A forked worker inherits the mending."""
    content = path.read_bytes()
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=lambda _: path.write_bytes(content)))
    spoil(path)


SPOILS = {"gone": lambda path: path.unlink(), "half written": lambda path: path.write_text("\x89PNG")}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("spoil", "workers"), [("gone", 0), ("half written", 0), ("gone", 1)])
def test_a_training_file_is_read_again(spoil, workers, data, tmp_path, monkeypatch, capfd):
    tiny.train(data, tmp_path / "unbroken")
    run = Trainer.run

    def spoilt(*arguments):
        spoil_until_a_pause(data / "masks/train/3.png", SPOILS[spoil], monkeypatch)
        return run(*arguments)

    monkeypatch.setattr(Trainer, "run", spoilt)
    tiny.train(data, tmp_path / "run", workers=workers)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert workers or "a later try succeeded" in capfd.readouterr().err


def test_a_validation_file_is_read_again(data, tmp_path, monkeypatch):
    expected, scores = tiny.train(data, tmp_path / "unbroken"), Evaluation.scores

    def spoilt(*arguments):
        spoil_until_a_pause(data / "images/val/7.png", SPOILS["gone"], monkeypatch)
        return scores(*arguments)

    monkeypatch.setattr(Evaluation, "scores", spoilt)
    assert tiny.train(data, tmp_path / "run") == expected


def test_a_fault_of_the_users_code_is_not_tried_again(data, tmp_path):
    calls = []

    def transform(sample, _rng):
        calls.append(sample.name)
        raise KeyError("mine")

    with pytest.raises(InputError, match="mine"):
        tiny.train(data, tmp_path / "run", transform=transform)
    assert len(calls) == 1


class Trap:
    """Raises at a call, counted from the first step."""

    def __init__(self, number=None):
        self._number, self._calls = number, None

    def on_start(self, _state):
        self._calls = count(1)

    def __call__(self, *_):
        if self._calls and next(self._calls) == self._number:
            raise MemoryError("trapped")


def trapped(place, trap):
    """Arguments of `train`, with `trap` in that place."""
    model = tiny.network()
    if place == "forward":
        model[-1].register_forward_hook(trap)
    elif place == "backward":
        model[0].weight.register_hook(trap)

    def transform(sample, _rng):
        if place == "loading":
            trap()
        return sample

    callbacks = [trap, lambda _: place == "callback" and trap()]
    return {"model": model, "transform": transform, "callbacks": callbacks}


@pytest.mark.parametrize(
    ("place", "accumulate", "call"),
    [
        ("loading", 1, 7),
        ("loading", 2, 15),  # after the step's first batch has moved the norm's statistics
        ("forward", 1, 4),
        ("forward", 2, 8),
        ("backward", 1, 4),
        ("callback", 1, 3),
    ],
)
def test_an_error_loses_no_whole_step(place, accumulate, call, data, tmp_path, capsys):
    train, run, unbroken = (
        partial(tiny.train, data, accumulate=accumulate),
        tmp_path / "run",
        tmp_path / "all",
    )
    train(unbroken, **trapped(place, Trap()))
    with pytest.raises(MemoryError, match="trapped"):
        train(run, **trapped(place, Trap(call)))
    assert saved_steps(run) == [3]
    assert "Step 3 is saved" in capsys.readouterr().err
    train(run, resume=True, **trapped(place, Trap()))
    assert_same_weights(run, unbroken)
    assert losses(run) == losses(unbroken)


def test_a_file_that_stays_away_loses_no_step(data, tmp_path):
    run, images = tmp_path / "run", data / "images"
    tiny.train(data, tmp_path / "unbroken")
    with pytest.raises(InputError, match="images"):
        tiny.train(data, run, callbacks=[lambda state: state.step == 2 and images.rename(data / "away")])
    assert saved_steps(run) == [2]
    (data / "away").rename(images)
    tiny.train(data, run, resume=True)
    assert_same_weights(run, tmp_path / "unbroken")
    assert read_json(run / "scores.json") == read_json(tmp_path / "unbroken/scores.json")


def test_a_step_that_fails_in_its_update_is_not_saved(data, tmp_path, monkeypatch):
    monkeypatch.setattr(MovingAverage, "update", trap := Trap(4))
    with pytest.raises(MemoryError):
        tiny.train(data, tmp_path, checkpoint_every=2, callbacks=[trap])
    assert saved_steps(tmp_path) == [2]


def test_a_step_that_a_graph_has_not_captured_yet_goes_back_too(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Stepper, "uses_graph", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(Stepper, "_graph_for", lambda *_: None)
    with pytest.raises(MemoryError):
        tiny.train(data, tmp_path, **trapped("forward", Trap(4)))
    assert saved_steps(tmp_path) == [3]


def test_a_failure_to_go_back_does_not_hide_the_error(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(BufferBackup, "put_back", Mock(side_effect=RuntimeError("the device is lost")))
    with pytest.raises(MemoryError):
        tiny.train(data, tmp_path, **trapped("forward", Trap(4)))
    assert "step 3 could not be saved: the device is lost" in capsys.readouterr().err


def test_a_buffer_that_cannot_be_put_back_is_not_saved(data, tmp_path):
    arguments = trapped("forward", Trap(4))
    (model := arguments["model"]).register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda *_: setattr(model, "calls", model.calls + 1))
    with pytest.raises(MemoryError):
        tiny.train(data, tmp_path, checkpoint_every=2, **arguments)
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize("task", ["rotated", "lidar", "points"])
def test_every_task_goes_back_to_its_last_whole_step(task, tmp_path, monkeypatch):
    data, kind, calls = tiny.dataset(tmp_path / "data", task), TASKS[task], count(1)
    loss = kind.loss

    def failing(*arguments):
        values = loss(*arguments)
        if next(calls) == 2:
            raise MemoryError
        return values

    monkeypatch.setattr(kind, "loss", failing)
    surefoot(*COMMANDS[task](data, tmp_path / "run")).failed("Step 1 is saved", "out of memory", code=1)
    surefoot(*COMMANDS[task](data, tmp_path / "run", "--resume")).succeeded()
    surefoot(*COMMANDS[task](data, tmp_path / "unbroken")).succeeded()
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
