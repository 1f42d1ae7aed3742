"""A bad step stops the run before its weights are saved, and leaves the evidence."""

import shutil
from itertools import count

import pytest
import torch

from surefoot import InputError
from surefoot._stored import load_tensors
from surefoot._tasks.segmentation import Segmentation
from tests.cli.program import assert_same_weights, saved_steps, train

pytestmark = pytest.mark.usefixtures("no_report")

PLAN = {"steps": 5, "checkpoint_every": 2}
sound_loss = Segmentation.loss


def spoil_step(monkeypatch, number, spoilt_loss):
    steps = count(1)
    monkeypatch.setattr(
        Segmentation,
        "loss",
        lambda *arguments: (spoilt_loss if next(steps) == number else sound_loss)(*arguments),
    )


def nan_loss(objective, network, batch):
    values = sound_loss(objective, network, batch)
    return values | {"loss": values["loss"] * torch.nan}


def infinite_gradient(objective, network, batch):
    values = sound_loss(objective, network, batch)
    values["loss"].register_hook(lambda gradient: gradient * torch.inf)
    return values


def infinite_statistics(objective, network, batch):
    values = sound_loss(objective, network, batch)
    next(value for name, value in network.named_buffers() if "running_var" in name).data.fill_(torch.inf)
    return values


def bad_label(objective, network, batch):
    batch["labels"][1, 5, 7] = 200
    return sound_loss(objective, network, batch)


def refusal(*_):
    raise InputError("this cannot be used")


@pytest.mark.parametrize(
    ("spoilt_loss", "phrase"),
    [
        (nan_loss, "the loss is not finite"),
        (infinite_gradient, "the gradient norm is not finite"),
        (infinite_statistics, "running_var is not finite"),
        (bad_label, "200"),
        (refusal, "this cannot be used"),
    ],
)
def test_a_bad_step_is_never_saved(spoilt_loss, phrase, streets, tmp_path, monkeypatch):
    spoil_step(monkeypatch, 4, spoilt_loss)
    outcome = train(streets, tmp_path, **PLAN)
    _, header, batch = load_tensors(path := tmp_path / "batch-00000004-rank0.safetensors", "batch")
    outcome.failed(phrase, "stopped at step 4", f"Its samples: {', '.join(header['samples'])}", path)
    assert len(header["samples"]) == 2
    assert batch["images"].shape == (2, 48, 48, 3)
    if spoilt_loss is bad_label:
        assert f"That is in {header['samples'][1]}." in outcome.err
        assert batch["labels"][1, 5, 7] == 200
    assert saved_steps(tmp_path) == ([2, 3] if spoilt_loss is refusal else [2])  # That one updated nothing.
    assert not (tmp_path / "model.safetensors").exists()


def test_a_diverged_run_stops(streets, tmp_path):
    train(streets, tmp_path, steps=9, checkpoint_every=1, lr=1e30).failed("is not finite", "Lower lr")
    for path in tmp_path.glob("checkpoint-*"):
        assert all(value.isfinite().all() for value in load_tensors(path, "checkpoint").tensors.values())


def test_a_run_resumes_once_the_fault_is_gone(streets, tmp_path, monkeypatch):
    train(streets, tmp_path / "sound", **PLAN).succeeded()
    spoil_step(monkeypatch, 3, nan_loss)
    train(streets, tmp_path / "run", **PLAN).failed("not finite")
    train(streets, tmp_path / "run", "--resume", **PLAN).succeeded()
    assert_same_weights(tmp_path / "run", tmp_path / "sound")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_damaged_after_the_check_is_named(workers, streets, tmp_path, monkeypatch):
    data = shutil.copytree(streets, tmp_path / "data")

    def damage(*arguments):
        (data / "masks/train/0003.png").write_text("gone")
        return sound_loss(*arguments)

    spoil_step(monkeypatch, 1, damage)
    train(data, tmp_path / "run", steps=12, workers=workers).failed("masks/train/0003.png")


@pytest.mark.parametrize(
    "exhaust", [lambda *_: torch.empty(2**60, dtype=torch.uint8), lambda *_: bytearray(2**60)]
)
def test_running_out_of_memory_says_what_to_lower(exhaust, streets, tmp_path, monkeypatch):
    spoil_step(monkeypatch, 3, exhaust)
    train(streets, tmp_path, **PLAN).failed("out of memory", "--batch-size", code=1)
    assert saved_steps(tmp_path) == [2]
