"""Augmentation in training and at test time, and what two classes get: their own headline and a threshold."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import surefoot
from surefoot import InputError
from surefoot._engine.loader import Batches
from surefoot._stored import load_tensors, save_tensors
from surefoot._tasks import jobs, segmentation_logits
from surefoot.data import Dataset, Sample
from surefoot.metrics import MeanIoU
from tests.tasks.parts import task_around, training_of

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 256, (32, 48, 3), np.uint8)
PAIRS = [(IMAGE, IMAGE[..., 0] > 200)] * 2
DATA = {"train": PAIRS, "val": PAIRS}


def network():
    torch.manual_seed(0)
    return nn.Conv2d(3, 2, 4, stride=2, padding=1).eval()


def train(run, **settings):
    plan = {"classes": ["background", "defect"], "steps": 2, "batch_size": 2, "device": "cpu"}
    return surefoot.train(network(), DATA, run, **plan | settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(path := tmp_path_factory.mktemp("run"))
    return path


@pytest.mark.parametrize(
    "setting", [{"vertical_flip": True}, {"rotate90": True}, {"max_rotation": 1}, {"rare_class_sampling": 1}]
)
def test_each_augmentation_changes_batches_that_still_follow_from_seed_and_step(setting):
    def batch(**settings):
        dataset = jobs._for_task(Dataset(DATA, ["background", "defect"]), "segmentation")
        training = training_of("fast_scnn", dataset, crop=8, batch_size=8, auxiliary=False, **settings)
        batches = Batches(training.data, training.task.settings, training.task.world)
        return [batches.load(step)["images"] for step in (3, 2, 3)]

    first, other, again = batch(**setting)
    assert first.equal(again) and not first.equal(other) and not first.equal(batch()[0])


def probabilities(image, **settings):
    task = task_around(network(), "segmentation", 2, **settings)
    return task.predict_batch([Sample(np.ascontiguousarray(image))], True)[0].probabilities


@pytest.mark.parametrize("how", [{}, {"inference": "sliding", "window": (16, 20)}])
@pytest.mark.parametrize("vertical", [False, True])
def test_flips_average_the_probabilities_of_flipped_images(how, vertical):
    steps = [(down, across) for down in (1, -1)[: 1 + vertical] for across in (1, -1)]
    expected = np.mean([probabilities(IMAGE[::y, ::x], **how)[:, ::y, ::x] for y, x in steps], 0)
    found = probabilities(IMAGE, tta_flip=True, vertical_flip=vertical, **how)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.abs(found - probabilities(IMAGE, **how)).max() > 0.1


@pytest.mark.parametrize("how", [{"size_multiple": 1}, {"inference": "sliding", "window": (16, 20)}])
def test_scales_average_the_probabilities_at_each_short_side(how):
    expected = np.mean([probabilities(IMAGE, short_side=side, **how) for side in (16, 32, 48)], 0)
    found = probabilities(IMAGE, tta_scales=(0.5, 1, 1.5), **how)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_each_window_of_a_huge_image_is_augmented_on_its_own(monkeypatch):
    monkeypatch.setattr(segmentation_logits, "MOST_PROBABILITIES", 0)
    tta = {"tta_flip": True, "tta_scales": (1, 1.5)}
    found = probabilities(IMAGE, inference="sliding", window=(32, 24), overlap=0, **tta)
    expected = np.concatenate([probabilities(half, **tta) for half in np.hsplit(IMAGE, 2)], 2)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("how", [{}, {"inference": "sliding", "window": 16}, {"tta_flip": True}])
def test_a_threshold_decides_labels_and_scores_but_not_probabilities(run, device, how):
    how = {**how, "device": device, "precision": "float32"}
    trained = surefoot.load(run, network(), threshold=0.3, **how)
    soft = surefoot.load(run, network(), **how).predict(IMAGE, probabilities=True)
    for _ in range(4):  # Also once a GPU has captured its graph.
        labels, is_clear = trained.predict(IMAGE), np.abs(soft[1] - 0.3) > 1e-3
        assert (labels == (soft[1] > 0.3))[is_clear].all() and (labels != soft.argmax(0)).any()
        np.testing.assert_allclose(trained.predict(IMAGE, probabilities=True), soft, atol=1e-3)
    metric = MeanIoU(trained.classes)
    metric.update(labels, PAIRS[0][1])
    assert trained.evaluate(DATA)["foreground_iou"] == pytest.approx(metric.compute().headline[1], abs=0.1)


def test_an_exported_file_has_the_threshold_and_refuses_augmentation(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    with pytest.raises(InputError, match="test-time augmentation"):
        surefoot.load(run, network(), tta_flip=True).export(tmp_path / "model.onnx")
    trained = surefoot.load(run, network(), threshold=0.3, device="cpu")
    session = onnxruntime.InferenceSession(trained.export(tmp_path / "model.onnx"))
    assert (session.run(None, {"images": IMAGE[None]})[0][0] == trained.predict(IMAGE)).mean() > 0.998
    assert json.loads(session.get_modelmeta().custom_metadata_map["surefoot"])["threshold"] == 0.3


def test_a_threshold_needs_two_classes():
    with pytest.raises(InputError, match="there are 3 classes"):
        task_around(network(), "segmentation", 3, threshold=0.3)


def test_the_foreground_decides_the_best_weights_unless_the_run_began_with_the_mean(tmp_path, capsys):
    scores = train(tmp_path)
    best = load_tensors(path := tmp_path / "best.safetensors", "model")
    assert (best.header["metric"], best.header["score"]) == ("foreground_iou", scores["foreground_iou"])
    assert "val Foreground IoU" in "".join(capsys.readouterr())
    assert "Foreground precision" in (tmp_path / "report.html").read_text()

    header = {key: value for key, value in best.header.items() if key not in ("metric", "checksum")}
    save_tensors(
        path, "model", header | {"score": 1.0}, {key: one.clone() for key, one in best.tensors.items()}
    )
    scores = train(tmp_path, steps=4, resume=True, patience=5, eval_every=3)
    header = load_tensors(path, "model").header
    assert header["metric"] == "miou" and header["score"] >= scores["miou"]
