"""Every task with a backbone normalises images as its checkpoint did, and a run keeps what it recorded."""

import pytest
import timm

import surefoot
from surefoot._tasks.inputs import IMAGENET_MEAN, Normalizer
from tests.cli.program import read_json
from tests.tasks import points, rotated

pytestmark = pytest.mark.usefixtures("no_report")
PLAN = {"steps": 1, "batch_size": 2, "device": "cpu"}
OWN = STD = (127.5,) * 3
CASES = {
    "vit_segmenter": ("streets", {"crop": 32, "stride": 32, "backbone": "test_vit"}),
    "oriented_rcnn": ("harbours", rotated.SMALL | {"crop": 64, "backbone": "test_resnet"}),
    "deepviewagg": ("yards", points.SMALL | points.ENCODER),
}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """timm publishes these small networks with a mean and deviation of a half."""

    def download(repository, **_):
        return timm.create_model(repository.removeprefix("timm/")).state_dict()

    monkeypatch.setattr("timm.models.load_state_dict_from_hf", download)


@pytest.fixture
def used(monkeypatch):
    seen, call = set(), Normalizer.__call__

    def watched(self, images):
        seen.add((self.mean, self.std))
        return call(self, images)

    monkeypatch.setattr(Normalizer, "__call__", watched)
    return seen


@pytest.mark.parametrize("name", CASES)
def test_training_resuming_and_scoring_use_the_checkpoints(name, used, request, tmp_path):
    data, small = request.getfixturevalue(CASES[name][0]), CASES[name][1]
    # Naming the backbone is enough where the recipe has pretrained weights.
    weights = {} if name == "vit_segmenter" else {"pretrained": small["backbone"]}
    surefoot.train(name, data, tmp_path, **PLAN | small | weights)
    surefoot.train(name, data, tmp_path, resume=True, steps=2, device="cpu")
    surefoot.load(tmp_path, device="cpu").evaluate(data)
    assert used == {(OWN, STD)}


def test_a_setting_outranks_the_checkpoint(used, streets, tmp_path):
    surefoot.train("vit_segmenter", streets, tmp_path, **PLAN | CASES["vit_segmenter"][1], mean=(1, 2, 3))
    assert used == {((1, 2, 3), STD)}


def test_a_run_that_recorded_imagenets_keeps_it(used, streets, tmp_path, monkeypatch):
    run, small = tmp_path / "run", CASES["vit_segmenter"][1]
    with monkeypatch.context() as patch:  # as release 0.1 trained
        patch.setattr("surefoot._engine.setup.normalisation", lambda *_: {})
        surefoot.train("vit_segmenter", streets, run, **PLAN | small)
    surefoot.train("vit_segmenter", streets, run, resume=True, steps=2, device="cpu")
    surefoot.train("vit_segmenter", streets, tmp_path / "tuned", **PLAN, crop=32, pretrained=run)
    assert {mean for mean, _ in used} == {IMAGENET_MEAN} == {tuple(read_json(run / "run.json")["mean"])}
