import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import EntryPoint
from typing import Any

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError
from torch import nn

from surefoot import InputError, _plugins
from surefoot.models import DatasetStatistics, PointPillars, create_model, list_models, register_model
from surefoot.models._spec import ModelSpec, build_model, model_spec

pytestmark = pytest.mark.usefixtures("forgets_added_models")

KITTI = (0, -39.68, -3, 69.12, 39.68, 1)
BOXES = np.array([[9, 0, -1, 4, 2, 1.5, 0], [5, 3, -0.8, 5, 2, 1.7, 1], [7, 1, -0.5, 0.4, 0.3, 1, 0]])
LABELS = np.array([0, 0, 1])


def tiny(classes, widths: "Sequence[int]" = (4, 8), *, norm: "Absent" = nn.BatchNorm2d, pretrained=None):  # noqa: F821
    return nn.Sequential(nn.Conv2d(3, widths[0], 1), nn.Conv2d(widths[0], classes, 1))


def test_a_plain_module_gets_the_options_that_rebuild_it():
    register_model("tiny", tiny, task="segmentation")
    assert "tiny" in list_models("segmentation") and "tiny" not in list_models("lidar")
    assert create_model("tiny", 2).options == {"widths": [4, 8]}
    model = create_model("tiny", 2, widths=(6,), norm="group", pretrained="weights.pt")
    assert model.options == {"widths": [6], "norm": "group"}
    assert create_model("tiny", 2, **model.options)[0].out_channels == 6


@pytest.mark.parametrize("build", [tiny, partial(tiny, pretrained="file")], ids=["function", "partial"])
def test_options_are_those_of_build_and_of_fit(build):
    def fit(options, statistics, *, margin: float = 1.0):
        return options

    spec = ModelSpec("tiny", build, "segmentation", fit=fit)
    annotations = {name: parameter.annotation for name, parameter in spec.options.items()}
    assert annotations == {"widths": Sequence[int], "norm": Any, "pretrained": Any, "margin": float}
    assert list(spec.build_options) == ["widths", "norm", "pretrained"]
    assert build_model(spec, 3, {"widths": [5]}).options == {"widths": [5]}


@pytest.mark.parametrize("name", list_models())
def test_pydantic_takes_every_default(name):
    for parameter in model_spec(name).options.values():
        assert TypeAdapter(parameter.annotation).validate_python(parameter.default) == parameter.default


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("pointpillars", "point_range", [0, 1]),
        ("pointpillars", "depths", [1, 1, -1]),
        ("pointpillars", "pillar_size", 0),
        ("oriented_rcnn", "samples", 3),
        ("deepviewagg", "view_widths", [2]),
        ("sparse_unet", "widths", [8, 0]),
    ],
)
def test_annotations_carry_the_limits(name, option, value):
    with pytest.raises(ValidationError):
        TypeAdapter(model_spec(name).options[option].annotation).validate_python(value)


def test_only_a_users_name_can_be_taken_again():
    for task in ("points", "lidar"):
        register_model("mine", PointPillars, task=task)
    assert model_spec("mine").task == "lidar"
    with pytest.raises(InputError, match="one of Surefoot's models"):
        register_model("pointpillars", tiny, task="lidar")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": tiny}, "must be a string"),
        ({"task": "lidr"}, "Did you mean 'lidar'"),
        ({"build": nn.ReLU()}, "an instance of ReLU, but must be a class or function"),
        ({"fit": {}}, "must be a function"),
        ({"class_layers": "head("}, "a regular expression"),
        ({"architecture": ["width"]}, "Did you mean 'widths'"),
        ({"recipe": {"model.depth": 2}}, "unknown option 'depth'"),
    ],
)
def test_a_bad_registration_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        register_model(**{"name": "tiny", "build": tiny, "task": "segmentation"} | changes)
    assert "tiny" not in list_models()


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda classes: None, {}, "returned NoneType, not a torch.nn.Module"),
        (tiny, {"norm": nn.GroupNorm}, "(?s)norm is <class.*as JSON"),
        (lambda classes, width: nn.ReLU(), {}, "'width' has no value"),
        (lambda classes: nn.ModuleDict({"options": nn.ReLU()}), {}, "model.options is ReLU"),
    ],
)
def test_a_bad_build_is_named(build, options, message):
    register_model("tiny", build, task="segmentation")
    with pytest.raises(InputError, match=message):
        create_model("tiny", 2, **options)


def test_plugins_are_found(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"(?s)unknown model 'plugged'.*plugin.*register_model"):
        create_model("plugged", 2)
    (tmp_path / "a_model_plugin.py").write_text(
        "import surefoot, torch\nsurefoot.models.register_model('plugged', torch.nn.PReLU, task='points')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_plugins, "_loaded", set())
    monkeypatch.setattr(
        _plugins, "_entry_points", lambda: [EntryPoint("a", "a_model_plugin", _plugins.GROUP)]
    )
    assert create_model("plugged", 2).num_parameters == 2
    del sys.modules["a_model_plugin"]


def fitted(point_range, options=None, fit_anchors="auto", **facts):
    statistics = DatasetStatistics(("Car", "Cone"), BOXES, LABELS, point_range=point_range, **facts)
    return model_spec("pointpillars").fit(options or {}, statistics, fit_anchors=fit_anchors)


def test_kitti_keeps_its_usual_geometry():
    with pytest.warns(UserWarning, match="further apart than Cone is wide"):
        options = fitted(KITTI)
    assert (options["point_range"], options["pillar_size"], options["max_pillars"]) == (KITTI, 0.16, 16_000)
    assert options["anchors"] == [[3.9, 1.6, 1.56, -1.0, 0.6, 0.45], [0.4, 0.3, 1, -0.5]]
    assert fitted(KITTI, {"pillar_size": 0.1}, fit_anchors=True)["anchors"][0] == [4.5, 2, 1.6, -0.9]


def test_other_data_gets_its_own_geometry():
    extent = (0, -5, -2, 10, 5, 2)
    options = fitted(extent)
    assert (options["pillar_size"], options["max_pillars"], options["max_eval_pillars"]) == (0.08, 64e3, 64e3)
    assert options["point_range"] == (-0.12, -5.12, -2, 10.12, 5.12, 2)
    assert options["anchors"][0] == [4.5, 2, 1.6, -0.9]
    assert fitted(extent, fit_anchors=False)["anchors"][0][0] == 3.9
    asked = {"point_range": extent, "width": 8, "anchors": [[1, 1, 1, 0]] * 2, "max_eval_pillars": 9}
    assert asked.items() <= fitted(extent, asked).items()
    assert create_model("pointpillars", 2, **options).options["point_range"] == list(options["point_range"])


def test_fine_tuning_keeps_the_pillars_and_for_the_same_classes_the_anchors():
    extent, run = (0, -5, -2, 10, 5, 2), {"pillar_size": 0.1, "anchors": [[1, 1, 1, 0, 0.5, 0.3]] * 2}
    assert run.items() <= fitted(extent, inherited=run, same_classes=True).items()
    assert fitted(extent, inherited=run)["anchors"][0] == [4.5, 2, 1.6, -0.9]
    options = fitted(extent, {"pillar_size": 0.05}, True, inherited=run, same_classes=True)
    assert (options["pillar_size"], options["anchors"][0][0]) == (0.05, 4.5)
