import ast
import json
import re
import runpy
import sys
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from surefoot import _plugins
from surefoot._demo.lidar import generate_streets
from surefoot.data import open_dataset
from tests.cli.program import no_report, read_json, surefoot, surefoot_process  # noqa: F401

EXAMPLES = Path(__file__).parents[1] / "examples"
LEAST_FIGURES = {"own_loop.py": 0.95, "new_dataset.py": 85, "new_model.py": 85, "own_module.py": 85}

pytestmark = pytest.mark.usefixtures("no_report", "forgets_added_models")


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_it_learns(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    names = runpy.run_path(str(script), run_name="__main__")
    assert float(re.search(r"[\d.]+", capsys.readouterr().out)[0]) >= LEAST_FIGURES[script.name]
    for exported in tmp_path.rglob("*.onnx"):
        image, truth = (np.tile(each, (1, 2, 1)[: each.ndim])[5:] for each in names["sample"](99))
        (masks,) = onnxruntime.InferenceSession(exported).run(None, {"images": image[None]})
        trained = names["surefoot"].load(names["run"], model=names["unet"](), precision="float32")
        assert (masks[0] == trained.predict(image)).mean() > 0.999
        assert (masks[0] == truth).mean() > 0.85


def test_the_examples_use_only_public_names():
    for script in EXAMPLES.rglob("*.py"):
        nodes = [node for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.ImportFrom)]
        assert [node.module for node in nodes if "._" in node.module] == []


def install(site, plugins):
    """What pip leaves for a package, as far as finding its entry points goes."""
    (record := site / "surefoot_example-0.1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: surefoot-example\nVersion: 0.1.0\n")
    lines = [f"{name} = {module}" for name, module in plugins.items()]
    (record / "entry_points.txt").write_text("\n".join(["[surefoot.plugins]", *lines]))


def look_in(*folders):
    sys.path[:0] = map(str, folders)
    _plugins._entry_points.cache_clear()


def test_the_commands_use_an_installed_plugins_model_and_format(tmp_path):
    project = tomllib.loads((EXAMPLES / "plugin/pyproject.toml").read_text())["project"]
    install(tmp_path / "site", project["entry-points"]["surefoot.plugins"])
    data, run, out = tmp_path / "data", tmp_path / "run", tmp_path / "out"
    generate_streets(tmp_path / "kitti", train=6, val=2)
    dataset = open_dataset(tmp_path / "kitti")
    for split in ("train", "val"):
        (data / split).mkdir(parents=True)
        for one in dataset.split(split):
            boxes = one.boxes[one.labels == dataset.classes.index("Car")]
            np.savez(data / split / one.name, points=one.points, boxes=boxes, names=["car"] * len(boxes))

    def command(*words):
        installed = partial(look_in, tmp_path / "site", EXAMPLES / "plugin")
        return surefoot_process([*map(str, words)], installed).succeeded()

    assert "tiny_pillars" in command("models").out
    assert json.loads(command("check", data, "--json").out)["format"] == "npz-scans"
    command(
        "train",
        "tiny_pillars",
        "--data",
        data,
        "--out",
        run,
        "--steps",
        60,
        "model.width=16",
        "pillar_size=0.5",
    )
    assert read_json(run / "run.json")["options"].items() >= {"width": 16, "pillar_size": 0.5}.items()
    scores = json.loads(command("eval", run, "--data", data, "--json").out)
    assert scores == read_json(run / "scores.json")["val"]
    assert scores["ap25"] > 20
    assert "2 scans" in command("predict", run, data / "val", "--out", out).out
    assert all(read_json(path)["objects"] for path in out.rglob("*.json"))
    surefoot("eval", run, "--data", data).failed("unknown model 'tiny_pillars'", "install its plugin")


def test_a_broken_plugin_is_named(tmp_path):
    install(tmp_path, {"broken": "no_such_module"})
    outcome = surefoot_process(["models"], partial(look_in, tmp_path))
    outcome.failed("the plugin 'broken' cannot be loaded", "pip uninstall surefoot-example")
