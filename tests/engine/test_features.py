"""The best weights, early stopping, EMA, accumulation, float16 and callbacks, each with exact resuming."""

import shutil

import cv2
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import surefoot
from surefoot import InputError
from surefoot._engine import optimizer
from surefoot._engine.inference import Evaluation
from surefoot._stored import load_tensors
from surefoot.metrics import Scores
from tests.cli.program import assert_same_weights, history, read_json, saved_steps, weights

pytestmark = pytest.mark.usefixtures("no_report")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.Conv2d(8, 7, 1))


@pytest.fixture
def train(streets, tmp_path):
    def run(name, *callbacks, model=None, device="cpu", **settings):
        plan = {"steps": 6, "batch_size": 2, "crop": 32, "log_every": 1, "workers": 0, **settings}
        surefoot.train(model or network(), streets, tmp_path / name, None, callbacks, device=device, **plan)
        return tmp_path / name

    return run


def rewound(run, name):
    """A copy, as it was when its older checkpoint had just been written."""
    copy = shutil.copytree(run, run.with_name(name), ignore=shutil.ignore_patterns("model.*", "scores.*"))
    max(copy.glob("checkpoint-*")).unlink()
    return copy


def scoring(monkeypatch, *values):
    """Make validations give these scores in turn."""
    remaining = iter(values)
    monkeypatch.setattr(Evaluation, "scores", lambda _: Scores({"miou": next(remaining)}, {}))


def test_the_best_weights_stay_beside_the_last(train, monkeypatch, capsys):
    scoring(monkeypatch, 10, 30, 30)
    run = train("run", eval_every=2)
    assert "The best val mIoU was 30.00, at step 4" in capsys.readouterr().err
    at_four = load_tensors(run / "checkpoint-00000004.safetensors", "checkpoint").under("model/")
    best = surefoot.load(run / "best.safetensors", model=network(), device="cpu").module
    torch.testing.assert_close(dict(best.state_dict()), at_four, rtol=0, atol=0)
    assert not torch.equal(at_four["0.weight"], weights(run)["0.weight"])

    scoring(monkeypatch, 20, 40, 35)
    for steps, best_step in ((7, 4), (9, 8)):
        train("run", steps=steps, eval_every=4, resume=True)
        assert load_tensors(run / "best.safetensors", "model").header["step"] == best_step


def test_patience_ends_a_run_and_a_resume_agrees(train, monkeypatch):
    plan = {"steps": 50, "eval_every": 1, "patience": 2}
    scoring(monkeypatch, 10, 9, 20, 20, 19)
    run = train("run", **plan)
    assert (saved_steps(run), read_json(run / "scores.json")["step"]) == ([4, 5], 5)
    for copy, scores in (
        (rewound(run, "killed"), (20, 19)),
        (shutil.copytree(run, run.with_name("ended")), (19,)),
    ):
        scoring(monkeypatch, *scores)
        assert_same_weights(train(copy.name, **plan, resume=True), run)
    scoring(monkeypatch, 19, 18)
    assert saved_steps(train("run", **plan | {"patience": 3}, resume=True)) == [5, 6]


def test_patience_needs_validations(train, streets, tmp_path):
    with pytest.raises(InputError, match="eval_every=0 makes none"):
        train("run", patience=1, eval_every=0)
    data = shutil.copytree(streets, tmp_path / "data", ignore=shutil.ignore_patterns("val"))
    with pytest.raises(InputError, match="patience needs val masks"):
        surefoot.train(network(), data, tmp_path / "run", patience=1)


def test_the_average_is_what_is_saved_and_scored_but_not_what_is_trained(train, streets):
    seen, expected = [], network()[0].weight.detach()
    run = train(
        "run", lambda state: seen.append(state.module[0].weight.detach().clone()), ema=0.3, eval_every=2
    )
    for done, value in enumerate(seen, 1):
        expected = expected.lerp(value, 1 - min(0.3, done / (done + 9)))
    torch.testing.assert_close(weights(run)["0.weight"], expected)
    assert torch.equal(seen[-1], weights(train("plain"))["0.weight"])
    for source in (run, max(run.glob("checkpoint-*"))):
        trained = surefoot.load(source, model=network(), device="cpu")
        assert torch.equal(trained.module[0].weight, weights(run)["0.weight"])
        assert trained.evaluate(streets) == read_json(run / "scores.json")["val"]


def test_accumulated_batches_train_as_one_large_batch(train, device):
    # Every pixel counts the same, so the mean of the batches' means is the large batch's.
    plan = {
        "optimizer": "sgd",
        "lr": 0.1,
        "precision": "float32",
        "device": device,
        "steps": None,
        "epochs": 7,
    }
    plan["loss"] = lambda logits, labels: nn.functional.cross_entropy(logits, labels % 7)
    plan["cuda_graph"] = device.type == "cuda"
    whole, parts = train("whole", batch_size=6, **plan), train("parts", batch_size=2, accumulate=3, **plan)
    assert saved_steps(whole) == saved_steps(parts) == [9]
    torch.testing.assert_close(weights(parts), weights(whole), rtol=1e-2, atol=1e-4)
    for ours, theirs in zip(history(parts), history(whole), strict=True):
        for name in ("train/loss", "train/gradient_norm", "train/lr"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-2)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_float16_skips_overflows_and_then_trains_as_float32_does(name, train, device, monkeypatch):
    monkeypatch.setattr(optimizer, "_FIRST_LOSS_SCALE", 2.0**22)
    plan = {"optimizer": name, "schedule": "constant", "warmup": 0, "device": device, "steps": 12}
    plan |= {"cuda_graph": device.type == "cuda", "clip_norm": 0.5, "lr": 0.01}
    run = train("overflowing", precision="float16", **plan)
    scales = [row["train/loss_scale"] for row in history(run)]
    assert scales[0] == 2**21 and history(run)[0]["train/gradient_norm"] == 0
    assert scales[-1] == scales[-2] > 2**10
    assert history(run)[-1]["train/gradient_norm"] > 0
    assert all(value.isfinite().all() for value in load_file(max(run.glob("checkpoint-*"))).values())

    monkeypatch.setattr(optimizer, "_FIRST_LOSS_SCALE", 2.0**10)
    half, full = (history(train(each, precision=each, **plan))[-1] for each in ("float16", "float32"))
    for key in ("train/loss", "train/gradient_norm"):
        assert half[key] == pytest.approx(full[key], rel=0.03)


def test_float16_does_not_hide_a_divergence(train):
    with pytest.raises(InputError, match=r'(?s)the loss is not finite.*precision="float32"'):
        train("run", precision="float16", lr=1e9, warmup=0)


def test_float16_is_the_default_only_for_training_on_a_gpu_without_bf16(monkeypatch):
    settings, gpu = optimizer.Settings(), torch.device("cuda")
    for capability, expected in {(7, 5): ["float16", "float32"], (8, 0): ["bf16", "bf16"]}.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, own=capability: own)
        assert [settings.arithmetic(gpu, training=each) for each in (True, False)] == expected


class Recorder(surefoot.Callback):
    def __init__(self):
        self.events = []

    def on_start(self, state):
        self.started = state.step

    def on_step(self, state):
        self.events.append([state.step, state.values["loss"]])

    def on_validation(self, state):
        self.events.append([state.step, state.scores["miou"]])

    def on_end(self, state):
        self.ended = (state.out / "model.safetensors").exists()

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


def test_everything_together_resumes_exactly(train, monkeypatch):
    monkeypatch.setattr(optimizer, "_STEPS_TO_DOUBLE_SCALE", 3)
    plan = {"ema": 0.9, "accumulate": 2, "precision": "float16", "eval_every": 4, "train_split": "trainval"}
    first, second = Recorder(), Recorder()
    run = train("run", first, **plan)
    resumed = train(rewound(run, "resumed").name, second, **plan, resume=True)
    assert_same_weights(resumed, run)
    assert [step for step, _ in first.events] == [1, 2, 3, 4, 4, 5, 6, 6]
    assert (second.events, second.started, second.ended) == (first.events, 4, True)
    assert history(resumed)[-1]["train/loss_scale"] == history(run)[-1]["train/loss_scale"] == 2**16
    assert read_json(run / "run.json")["samples"] == 7 + 3


def test_a_callback_ends_a_run_as_a_finished_one(train):
    run = train("run", lambda state: state.step == 2 and state.stop())
    assert (saved_steps(run), read_json(run / "scores.json")["step"]) == ([2], 2)
    assert_same_weights(train("run", resume=True), train("unbroken"))


class Misspelt:
    def on_epoch_end(self, state):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Misspelt(), "unknown callback method 'on_epoch_end'"),
        (Recorder, "an instance of"),
        (3, "an instance of"),
    ],
)
def test_a_callback_that_would_never_be_called_is_refused(callback, message, train):
    with pytest.raises(InputError, match=message):
        train("run", callback)


@pytest.mark.parametrize("name", ["backbone", "encoder"])
@pytest.mark.parametrize("setting", ["backbone_lr_scale", "pretrained_lr_scale"])
def test_the_backbones_rate_applies_to_any_model_that_has_one(name, setting, train):
    first, relu, last = network()
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(first, relu))
    model.add_module("head", last)
    train("run", model=model, **{setting: 0})
    assert torch.equal(first.weight, network()[0].weight)
    assert not torch.equal(last.weight, network()[2].weight)


def test_a_backbones_rate_without_a_backbone_is_warned_of(train, capsys):
    train("run", backbone_lr_scale=0)
    assert "backbone_lr_scale has no effect" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_training_leaves_opencvs_threads_alone(workers, train):
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        train("run", workers=workers)
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(before)
