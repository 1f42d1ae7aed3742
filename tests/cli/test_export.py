"""`surefoot export`, with users' own models. tests/tasks/test_every_model.py exports Surefoot's."""

import numpy as np
import pytest
import torch
from torch import nn

import surefoot
from surefoot import ops
from surefoot._tasks import exporting
from surefoot.data import open_dataset
from surefoot.errors import InputError
from surefoot.models import Segmenter, SegmenterOutput, add_segmenter
from surefoot.structures import Detections
from tests.cli import program
from tests.tasks import exported
from tests.tasks.lidar import scans  # noqa: F401
from tests.tasks.rotated import harbours  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_report", "forgets_added_models")
PLAN = {"steps": 1, "batch_size": 2, "eval_every": 0, "device": "cpu"}


class Tiny(Segmenter):
    align_corners = True

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.head = nn.Conv2d(3, num_classes, 3, stride=2)

    def forward(self, images):
        return SegmenterOutput(self.head(images), ())


class Dense(nn.Module):
    """A box a cell, filtered as people do it: into a list, with sizes that depend on the values."""

    def __init__(self, shift=lambda images: 0):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.shift = nn.Conv2d(3, 4, 16, 16), shift

    def forward(self, images, boxes=None, labels=None, score_threshold=0.5, nms_threshold=0.5):
        maps = self.conv(images)
        if boxes is not None:
            return maps.square().mean()
        return [self.detect(each, self.shift(images), score_threshold, nms_threshold) for each in maps]

    def detect(self, maps, shift, score_threshold, nms_threshold):
        cells = maps.flatten(1).T
        place, columns = torch.arange(cells.shape[0]), maps.shape[2]
        centres = 16.0 * torch.stack([place % columns, place // columns], 1) + shift
        boxes = torch.cat([centres, 40 * cells[:, :2].sigmoid(), cells[:, 2:3]], 1)
        scores = cells[:, 3].sigmoid()
        good = scores > score_threshold
        boxes, scores = boxes[good], scores[good]
        kept = ops.nms_rotated(boxes, scores, nms_threshold)
        return Detections(boxes[kept], scores[kept], torch.zeros_like(kept))


class Summit(nn.Module):
    """One box, at what `find` makes of the points."""

    def __init__(self, find):
        super().__init__()
        self.sides, self.find = nn.Parameter(torch.ones(4)), find

    def forward(self, points, boxes=None, labels=None, score_threshold=0, nms_threshold=0):
        if boxes is not None:
            return self.sides.sum()
        boxes = torch.stack([torch.cat([self.find(cloud[:, :3]), self.sides]) for cloud in points])[:, None]
        return Detections(boxes, torch.ones_like(boxes[..., 0]), torch.zeros_like(boxes[..., 0]).long())


@pytest.fixture(scope="module")
def summit(scans, tmp_path_factory):  # noqa: F811
    run = tmp_path_factory.mktemp("summit")
    surefoot.train(
        Summit(lambda points: points[0]),
        scans,
        run,
        task="lidar",
        ground_truth_sampling=0,
        metric="iou",
        **PLAN,
    )
    return lambda find: surefoot.load(run, model=Summit(find), device="cpu")


def test_a_segmenter_follows_the_settings_and_gives_probabilities(streets, tmp_path):
    exported.unlogged()
    add_segmenter("tiny", Tiny)
    run, file, settings = (
        tmp_path / "run",
        tmp_path / "new folder/a.onnx",
        {"short_side": 50, "size_multiple": 8},
    )
    program.train(streets, run, model="tiny", eval_every=0).succeeded()
    words = [f"{name}={value}" for name, value in settings.items()]
    outcome = program.surefoot("export", run, "--out", file, *words, "probabilities=true").succeeded()
    assert "checked against the model in ONNX Runtime" in " ".join(outcome.out.split())
    session, trained = exported.opened(file), surefoot.load(run, device="cpu", **settings)
    assert [each.name for each in session.get_outputs()] == ["masks", "probabilities"]
    exported.same_masks(trained, session, open_dataset(streets).split("val")[0])

    program.surefoot("export", run, "--out", run / "model.safetensors").failed("End --out with .onnx")
    program.surefoot("export", run, "--out", file, "inference=sliding").failed("inference=whole")


def test_a_detector_of_ones_own_keeps_its_threshold_and_resize(harbours, tmp_path):  # noqa: F811
    exported.unlogged()
    surefoot.train(Dense(), harbours, tmp_path, task="rotated", crop=64, **PLAN)
    trained = surefoot.load(tmp_path, model=Dense(), device="cpu", resize=0.5, score_threshold=0.55)
    session = exported.opened(trained.export(tmp_path / "a.onnx"))
    assert exported.facts(session)["score_threshold"] == 0.55
    image = np.random.default_rng(0).integers(0, 256, (75, 100, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    assert exported.same_detections(trained.predict(image), session.run(None, {"image": image}), least=1) > 5
    grey = np.full((40, 40, 3), 118, np.uint8)
    assert [each.shape for each in session.run(None, {"image": grey})] == [(0, 5), (0,), (0,)]


def test_a_detector_that_exports_wrongly_is_refused_though_it_finds_nothing_in_noise(harbours, tmp_path):  # noqa: F811
    exported.unlogged()
    surefoot.train(Dense(), harbours, tmp_path, task="rotated", crop=64, **PLAN)
    model = Dense(shift=lambda images: 3 if images.shape[2] < 100 else 0)
    with pytest.raises(InputError, match=r"lacks \d+ of the model's \d+ boxes in a 45 x 83 image"):
        surefoot.load(tmp_path, model=model, score_threshold=0.999).export(tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()


def test_ties_that_rounding_decides_are_not_held_against_a_file(harbours, tmp_path):  # noqa: F811
    """The file's scores all tie. The model's rise by a rounding error from one box to the next."""
    exported.unlogged()
    surefoot.train(Dense(), harbours, tmp_path, task="rotated", crop=64, **PLAN)
    trained = surefoot.load(tmp_path, model=(model := Dense()))
    model.conv.weight.data[3], model.conv.bias.data[3] = 0, 1

    def rounding(_layer, _inputs, maps):
        if not torch.compiler.is_exporting():
            maps[:, 3] += torch.linspace(0, 2e-6, maps[0, 3].numel()).view(maps.shape[2:])

    model.conv.register_forward_hook(rounding)
    assert trained.export(tmp_path / "a.onnx").exists()


def test_an_operator_with_no_standard_form_is_named(summit, tmp_path):
    exported.unlogged()
    with pytest.raises(InputError, match="Surefoot's neighbourhoods, which has no form in ONNX"):
        summit(lambda points: ops.neighbourhood_features(points, 3)[1][:3]).export(tmp_path / "a.onnx")


def test_an_unchecked_file_is_called_so(summit, tmp_path, monkeypatch):
    exported.unlogged()
    monkeypatch.setattr(exporting, "find_spec", lambda name: None)
    assert exporting.export(summit(lambda points: points[0])._task, tmp_path / "a.onnx").endswith(
        "not checked"
    )
    found = exported.opened(tmp_path / "a.onnx").run(["boxes"], {"points": np.float32([[1, 2, 3, 0]])})
    assert found[0][0, :3].tolist() == [1, 2, 3]
