"""What a released version offered still works. Additions pass. `surface.py` wrote the pins."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import surefoot
from tests.cli import program
from tests.cli.program import no_report  # noqa: F401
from tests.released import surface

every_task = pytest.mark.parametrize("task", surface.INPUTS)


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).parent.glob("surface-*.json")), ids=lambda path: path.stem
)
def pinned(request):
    return json.loads(request.param.read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return surface.unpack_runs(tmp_path_factory.mktemp("runs"))


def lost(before, now):
    gone = {name: [word for word in words if word not in now.get(name, ())] for name, words in before.items()}
    return {name: words for name, words in gone.items() if words or name not in now}


def by_position(parameters):
    starred = [index for index, word in enumerate(parameters) if word.startswith("*")]
    return parameters[: min(starred, default=None)]


def takes_the_same_calls(before, now):
    def keeps(old, new):  # A required parameter may gain a default.
        return old in (new, new.partition("=")[0])

    old, new = by_position(before), by_position(now)
    spreads = any(word[0] == "*" and word[1:].isidentifier() for word in before)
    return (
        (len(old) == len(new) if spreads else len(old) <= len(new))
        and all(map(keeps, old, new))
        and all(any(keeps(word, other) for other in now) for word in before if word != "*")
        and all(word in before or "=" in word or word[0] == "*" for word in now)
    )


@pytest.mark.parametrize(
    ("now", "is_fine"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 c=2 **more", True),
        ("a b=1 * d=3 c=2", True),
        ("a d=3 b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=1 / * c=2", False),
        ("a b=1 * c=3", False),
        ("a b * c=2", False),
        ("x b=1 * c=2", False),
        ("a b=1 * c=2 d", False),
        ("a b=1", False),
    ],
)
def test_the_comparison_allows_only_additions(now, is_fine):
    assert takes_the_same_calls(["a", "b=1", "*", "c=2"], now.split()) == is_fine


def test_functions_classes_and_methods_take_the_same_calls(pinned):
    now = surface.signatures()
    assert not {
        name: (before, now.get(name))
        for name, before in pinned["signatures"].items()
        if name not in now or not takes_the_same_calls(before, now[name])
    }


def test_names_attributes_and_fields_remain(pinned, runs):
    assert not lost(pinned["attributes"], surface.attributes(runs))
    now = surface.named_tuples()
    assert {name: now.get(name) for name in pinned["named_tuples"]} == pinned["named_tuples"]


def test_models_keep_their_classes_attributes_and_options(pinned):
    names = [name.removesuffix(" is") for name in pinned["models"] if name.endswith(" is")]
    assert not lost(pinned["models"], surface.models(names))


def test_commands_take_the_same_arguments_and_flags(pinned):
    def arguments(words):
        return [word.strip("[]") for word in words if not word.lstrip("[").startswith("-")]

    now = surface.commands()
    # What was required may have become optional.
    assert not lost(
        pinned["commands"],
        {name: words + [word.strip("[]") for word in words] for name, words in now.items()},
    )
    for name, before in pinned["commands"].items():
        assert arguments(now[name])[: len(arguments(before))] == arguments(before), name
        assert not [word for word in now[name] if word[0] != "[" and word not in before], name


def test_json_keeps_its_keys_and_their_types(pinned, runs, tmp_path):
    assert not lost(pinned["outputs"], surface.outputs(runs, tmp_path))


def value_sets(pinned, task, names=None):
    """Every default, then sets that between them hold every other pinned value."""
    values = {
        key.removeprefix(f"{task}."): each for key, each in pinned["settings"].items() if f"{task}." in key
    }
    values = {name: values[name] for name in names or values}
    for index in range(max(map(len, values.values()))):
        yield {name: each[index] for name, each in values.items() if index < len(each)}


def typed(settings):
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    ]


@every_task
def test_train_takes_every_setting_of_every_model(pinned, task, tmp_path):
    """Settings are checked first, so a complaint about the dataset means that they passed."""
    absent, run, config = tmp_path / "absent", tmp_path / "run", tmp_path / "settings.yaml"
    for model in pinned["settings"][f"{task} models"]:
        assert model in surefoot.list_models(task)
        words = ["train", model, "--data", absent, "--out", run, "--device", "cpu"]
        program.surefoot(*words, "no_such_setting=1").failed("no_such_setting")
        for settings in value_sets(pinned, task):
            error = surface.refusal(surefoot.train, model, absent, run, device="cpu", **settings)
            assert error.source == str(absent), error
            config.write_text("\n".join(word.replace("=", ": ") for word in typed(settings)))
            for more in (typed(settings), ["--config", config]):
                program.surefoot(*words, *more).failed(f"{absent}: ")


@every_task
def test_load_eval_and_predict_take_every_setting(pinned, runs, task, tmp_path):
    run, absent = runs / task / "run", tmp_path / "absent"
    defaults, *others = value_sets(pinned, task, pinned["settings"][f"{task} load"])
    for settings in (defaults, *others):
        assert surefoot.load(run, device="cpu", **settings).task == task
    for words in (["eval", run, "--data", absent], ["predict", run, absent, "--out", tmp_path / "out"]):
        program.surefoot(*words, "no_such_setting=1").failed("no_such_setting")
        program.surefoot(*words, "--device", "cpu", *typed(defaults)).failed(f"{absent}: ")


@every_task
@pytest.mark.usefixtures("no_report")
def test_a_setting_means_what_the_run_stored_under_its_name(runs, task, tmp_path):
    """Resuming warns of each setting that differs from the run's."""
    run = shutil.copytree(runs / task / "run", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    words = ["train", record["model"], "--data", runs / task / "data", "--out", run, "--device", "cpu"]
    same = program.surefoot(*words, "--resume", *typed(record["settings"])).succeeded()
    assert "changing" not in same.err
    if "rotate" in record["settings"]:
        changed = program.surefoot(*words, "--resume", "rotate=0.125").succeeded()
        assert f"from {record['settings']['rotate']} to 0.125" in changed.err


def predicted(runs, task, **settings):
    sample = np.load(runs / task / "expected.npz")["sample"]
    return surefoot.load(runs / task / "run", device="cpu", **settings).predict(sample)


@pytest.mark.parametrize(
    ("task", "fewer"),
    [
        ("rotated", [{"nms_iou": 0}, {"proposals": 3}]),
        ("lidar", [{"nms_iou": 0}, {"candidates": 3}, {"max_detections": 3}]),
    ],
)
def test_a_detectors_settings_take_effect(runs, task, fewer):
    loose = {"min_score": 0, "nms_iou": 0.9, **({"candidates": 100} if task == "lidar" else {})}
    scores = predicted(runs, task, **loose).scores
    middle = float(scores.min() + scores.max()) / 2
    assert middle <= predicted(runs, task, **{**loose, "min_score": middle}).scores.min()
    for settings in fewer:
        assert 0 < len(predicted(runs, task, **{**loose, **settings}).scores) < len(scores), settings


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("segmentation", {"short_side": 128}),
        ("segmentation", {"size_multiple": 80}),
        ("segmentation", {"inference": "sliding", "window": (48, 48)}),
        ("points", {"radius": 4}),
    ],
    ids=str,
)
def test_a_segmenters_settings_take_effect(runs, task, settings):
    assert (predicted(runs, task, **settings) != predicted(runs, task)).any()


def test_pictures_can_be_left_out(runs, tmp_path):
    scan = runs / "lidar/data" / surface.INPUTS["lidar"]
    program.surefoot("predict", runs / "lidar/run", scan, "--out", tmp_path, "pictures=false").succeeded()
    assert {path.suffix for path in tmp_path.rglob("[!.]*.*")} == {".json", ".txt"}
