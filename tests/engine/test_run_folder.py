"""What is in a run's folder is replaced only when asked, and read only when it is ours."""

import json
import os
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file

from surefoot import guard
from surefoot._engine.inference import Evaluation
from surefoot._stored import load_tensors
from tests.cli.program import (
    assert_same_weights,
    contents,
    read_json,
    saved_steps,
    surefoot,
    train,
    weights,
)
from tests.data.trees import flat

pytestmark = pytest.mark.usefixtures("no_report")

PLAN = {"steps": 4, "checkpoint_every": 2, "schedule": "constant", "warmup": 0}
NEWEST = "checkpoint-00000004.safetensors"


@pytest.fixture(scope="module")
def finished(streets, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    train(streets, run, **PLAN).succeeded()
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def rewrite(path, change):
    _, header, tensors = load_tensors(path, "model", "checkpoint")
    change(header, tensors)
    save_file(tensors, path, {"surefoot": json.dumps(header)})


@pytest.mark.parametrize(
    ("flags", "settings", "phrase"),
    [
        ([], {}, "already holds a run"),
        (["--resume", "--overwrite"], {}, "exclude each other"),
        (["--overwrite"], {"lr": -1}, "lr must be"),
        (["--overwrite"], {"cuda_graph": True}, "needs a GPU"),
        (["--overwrite"], {"class_weights": "[1,2]"}, "class_weights has 2 values"),
        (["--overwrite"], {"model": "lraspp", "pretrained": "absent.pt"}, "no such file"),
        (["--overwrite", "--format", "cityscapes"], {}, "is not laid out as cityscapes"),
        (["--resume"], {"model": "lraspp"}, 'was started with the model "fast_scnn"'),
        (["--resume"], {"optimizer": "sgd"}, "was started with optimizer"),
        (["--resume"], {"auxiliary": False}, "was started with options"),
        (["--resume"], {"steps": 3}, "is already at step 4"),
        (["--resume"], {"cuda_graph": True}, "needs a GPU"),
    ],
)
def test_a_refused_command_changes_nothing(flags, settings, phrase, streets, run, finished):
    train(streets, run, *flags, **PLAN | settings).failed(phrase)
    assert contents(run) == contents(finished)


def test_resuming_on_other_classes_is_refused(run, tmp_path):
    other = flat(tmp_path / "other", [0, 1], [0, 1], classes="a\nb")
    train(other, run, "--resume", **PLAN).failed("was started with classes")


def test_overwrite_removes_only_the_runs_own_files(streets, run):
    (old_events,) = (run / "tensorboard").iterdir()
    theirs = ["notes.txt", "checkpoint-best.safetensors", "batch-of-ranked.safetensors", ".notes.partial"]
    theirs += ["tensorboard/notes.txt", "tensorboard/events.out.tfevents.1.laptop"]
    for name in theirs:
        (run / name).write_text("mine")
    train(streets, run, "--overwrite", steps=1).succeeded()
    assert saved_steps(run) == [1]
    assert not old_events.exists()
    assert all((run / name).read_text() == "mine" for name in theirs)


@pytest.mark.parametrize("name", ["run.json", "scores.json", "report.html", "model.safetensors"])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_another_programs_file_is_not_replaced(name, flags, streets, tmp_path):
    (tmp_path / name).write_text("{}")
    train(streets, tmp_path, *flags).failed(tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_an_attempt_that_saved_nothing_may_be_started_again(streets, run):
    for path in run.glob("*.safetensors"):
        path.unlink()
    train(streets, run, steps=1).succeeded()
    assert saved_steps(run) == [1]


def test_resuming_a_finished_run_trains_no_further(streets, run, finished):
    outcome = surefoot("train", "fast_scnn", "--data", streets, "--out", run, "--device", "cpu", "--resume")
    assert "mIoU" in outcome.succeeded().out
    assert_same_weights(run, finished)
    assert read_json(run / "run.json") == read_json(finished / "run.json")


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_over(streets, run, finished):
    for path in run.glob("checkpoint-*"):
        path.unlink()
    train(streets, run, "--resume", steps=1).failed("no checkpoint to resume")
    assert_same_weights(run, finished)


def test_more_steps_extend_a_finished_run(streets, run, tmp_path):
    outcome = train(streets, run, "--resume", steps=6).succeeded()
    assert "changing steps from 4 to 6" in outcome.err
    train(streets, tmp_path / "longer", **PLAN | {"steps": 6}).succeeded()
    assert_same_weights(run, tmp_path / "longer")  # as the rate is constant


def test_a_stopped_extension_does_not_pass_for_finished(streets, run, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Evaluation, "scores", interrupt)
    train(streets, run, "--resume", steps=9, eval_every=5).failed(code=130)
    monkeypatch.undo()
    outcome = surefoot("eval", run, "--data", streets).succeeded()
    assert "has not finished; using its checkpoint from step 5" in outcome.err
    assert not (run / "scores.json").exists()


def test_a_truncated_model_is_written_again_from_the_checkpoint(streets, run, finished):
    os.truncate(run / "model.safetensors", 1000)
    surefoot("eval", run, "--data", streets).failed("model.safetensors: is cut short", "--resume")
    surefoot("train", "fast_scnn", "--data", streets, "--out", run, "--device", "cpu", "--resume").succeeded()
    assert_same_weights(run, finished)


def test_training_does_not_start_over_when_every_checkpoint_is_damaged(streets, run):
    for path in run.glob("checkpoint-*"):
        os.truncate(path, 1000)
    train(streets, run, "--resume", **PLAN).failed(NEWEST, "cut short")


def zero_second_half(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


@pytest.mark.parametrize(
    "damage", [zero_second_half, lambda content: content.replace(b"123.675", b"123.676", 1)]
)
def test_damage_that_keeps_a_files_length_is_noticed(damage, streets, run):
    for name in ("model.safetensors", "best.safetensors", NEWEST):
        (run / name).write_bytes(damage((run / name).read_bytes()))
        surefoot("eval", run / name, "--data", streets).failed(name, "its checksum does not match")
    (run / "model.safetensors").unlink()
    outcome = surefoot("eval", run, "--data", streets).succeeded()
    assert "using checkpoint-00000002.safetensors instead" in outcome.err


def test_a_damaged_replay_file_is_noticed(tmp_path):
    with suppress(IndexError), guard(report=tmp_path / "fault.json"):
        torch.ones(9999)[torch.tensor([1, 10_000] * 9999)]
    path = tmp_path / "fault.replay.safetensors"
    path.write_bytes(zero_second_half(path.read_bytes()))
    surefoot("replay", path, "--device", "cpu").failed("its checksum does not match")


def test_newer_formats_are_refused(streets, run):
    newer = "has format version 99, but this release reads up to 2"
    for name in ("model.safetensors", NEWEST):
        rewrite(run / name, lambda header, _: header.update(version=99))
    surefoot("eval", run, "--data", streets).failed("model.safetensors", newer, "Upgrade")
    train(streets, run, "--resume", **PLAN).failed(NEWEST, newer)
    (run / "run.json").write_text(json.dumps(read_json(run / "run.json") | {"version": 99}))
    train(streets, run, "--resume", **PLAN).failed("run.json", newer)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_refused_unopened(zipped, streets, tmp_path):
    path = tmp_path / "model.safetensors"
    torch.save(MakesAFolder(tmp_path / "ran"), path, _use_new_zipfile_serialization=zipped)
    surefoot("eval", tmp_path, "--data", streets).failed(path, "is a pickle")
    assert not (tmp_path / "ran").exists()


def test_foreign_weights_are_refused(streets, finished, tmp_path):
    save_file(weights(finished), tmp_path / "bare.safetensors")
    surefoot("eval", tmp_path / "bare.safetensors", "--data", streets).failed("is not a model file")
    surefoot("eval", tmp_path, "--data", streets).failed("holds no model or checkpoint")
    surefoot("eval", tmp_path / "absent", "--data", streets).failed("does not exist")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda header, _: header.pop("settings"), "it has no 'settings'"),
        (lambda header, _: header.update(task="juggling"), "unknown task"),
        (lambda header, _: header["classes"].pop(), "does not fit fast_scnn"),
        (lambda _, tensors: tensors.popitem(), "does not fit fast_scnn"),
    ],
)
def test_an_edited_model_file_is_refused(change, phrase, streets, run):
    rewrite(run / "model.safetensors", change)
    surefoot("eval", run, "--data", streets).failed(phrase)


def test_files_are_as_readable_as_the_users_others(finished, tmp_path):
    (tmp_path / "plain").touch()
    assert (finished / "model.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_training_goes_on_without_tensorboard(streets, tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    outcome = train(streets, tmp_path, steps=4).succeeded()
    assert outcome.err.count("going on without TensorBoard") == 1
