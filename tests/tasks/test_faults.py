"""Every task runs out of memory and of disk with a message that fits it."""

import re
import resource
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from surefoot._demo.plans import DEMOS
from surefoot._tasks.jobs import TASKS as TYPES
from tests.cli.program import contents, saved_steps, surefoot, training
from tests.tasks import lidar, points, rotated

pytestmark = pytest.mark.usefixtures("no_report")

# The dataset's fixture, the training command, and a setting that only this task would name in inference.
TASKS = {
    "segmentation": ("streets", training, "inference=sliding"),
    "rotated": ("harbours", rotated.small_training, "tile="),
    "detection": (
        "boxed_harbours",
        partial(training, model="rtmdet", size="tiny", backbone="test_resnet", crop=64),
        "tile=",
    ),
    "lidar": ("scans", lidar.small_training, "candidates="),
    "points": ("yards", points.small_training, "radius="),
}


class Stopped(NamedTuple):
    task: str
    data: Path
    run: Path
    err: str


def exhaust_memory(patch, *, training):
    call = torch.nn.Module.__call__

    def exhausting(module, *arguments, **options):
        if module.training == training and hasattr(module, "options"):  # A whole model has those.
            torch.empty(2**60, dtype=torch.uint8)
        return call(module, *arguments, **options)

    patch.setattr(torch.nn.Module, "__call__", exhausting)


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module", params=TYPES)
def stopped(request, tmp_path_factory):
    """A run that had the memory to train for a step, but not to be scored."""
    fixture, command, _ = TASKS[request.param]
    data, run = request.getfixturevalue(fixture), tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        exhaust_memory(patch, training=False)
        return Stopped(request.param, data, run, surefoot(*command(data, run, steps=1)).failed(code=1).err)


def predict(stopped, out):
    inputs = stopped.data / DEMOS[stopped.task].inputs
    return surefoot("predict", stopped.run, inputs, "--out", out, "--device", "cpu")


@pytest.mark.parametrize("task", TYPES)
def test_advice_names_settings_that_exist(task):
    kind = TYPES[task]
    accepting = (kind.settings_type().to_json(), kind.settings_type.marked("inference"))
    for advice, accepted in zip((kind.training_advice, kind.inference_advice), accepting, strict=True):
        named = set(re.findall(r"(\w+)=", advice))
        assert named
        assert named <= accepted.keys()


def test_out_of_memory_in_validation_keeps_the_model(stopped):
    message = stopped.err.partition("error: out of memory: ")[2]
    assert "Step 1 is saved" in message
    assert TASKS[stopped.task][2] in message
    assert "--batch-size" not in message
    assert (stopped.run / "model.safetensors").exists()


def test_out_of_memory_in_a_step_keeps_the_checkpoint(stopped, tmp_path, monkeypatch):
    run = shutil.copytree(stopped.run, tmp_path / "run")
    exhaust_memory(monkeypatch, training=True)
    outcome = surefoot(*TASKS[stopped.task][1](stopped.data, run, "--resume"))
    outcome.failed("out of memory", TYPES[stopped.task].training_advice, "--resume", code=1)
    assert saved_steps(run) == [1]


def test_out_of_memory_in_eval_and_predict(stopped, tmp_path, monkeypatch):
    exhaust_memory(monkeypatch, training=False)
    scoring = surefoot("eval", stopped.run, "--data", stopped.data, "--device", "cpu")
    for outcome in (scoring, predict(stopped, tmp_path)):
        outcome.failed("out of memory", TASKS[stopped.task][2], code=1)
        assert "--resume" not in outcome.err


def test_a_full_disk_leaves_earlier_predictions_whole(stopped, tmp_path):
    predict(stopped, tmp_path).succeeded()
    earlier = contents(tmp_path)
    with full_disk():
        outcome = predict(stopped, tmp_path)
    outcome.failed(f"error: {tmp_path}", "cannot be written")
    assert ".partial" not in outcome.err
    assert contents(tmp_path) == earlier


@pytest.fixture
def one_gigabyte_of_gpu():
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(0) + 2**30) / total, 0)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0, 0)


@pytest.mark.gpu
@pytest.mark.usefixtures("one_gigabyte_of_gpu")
def test_a_full_gpu_says_what_to_lower_and_that_helps(streets, tmp_path):
    run, on_gpu = tmp_path / "run", ("--device", "cuda")
    greedy = training(streets, run, *on_gpu, workers=0, batch_size=32, crop=1024)
    surefoot(*greedy).failed("error: out of memory: ", "--batch-size or crop=", code=1)
    surefoot(*training(streets, run, *on_gpu, "--resume", workers=0)).succeeded()
    for words in (
        ("eval", run, "--data", streets),
        ("predict", run, streets / "images/val", "--out", tmp_path / "out"),
    ):
        surefoot(*words, *on_gpu, "short_side=8192").failed("error: out of memory: ", "short_side=", code=1)
        surefoot(*words, *on_gpu, "short_side=128").succeeded()
