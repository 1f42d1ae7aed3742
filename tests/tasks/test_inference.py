"""Whole-image and sliding-window inference, against the plainest way to write each."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from surefoot._tasks import segmentation_logits
from surefoot._tasks.inputs import IMAGENET_MEAN, IMAGENET_STD
from surefoot._tasks.segmentation import SegmentationSettings
from surefoot.data import Sample
from surefoot.metrics import MeanIoU
from surefoot.models import Segmenter
from tests.tasks.parts import task_around

CPU = torch.device("cpu")
CLASSES = 5


class Coarse(Segmenter):
    """Its logits depend on where a window starts, and on all that is in it."""

    def __init__(self, align_corners):
        super().__init__(CLASSES)
        torch.manual_seed(0)
        self.align_corners = align_corners
        self.head = torch.nn.Conv2d(3, CLASSES, 5, stride=4, padding=2)

    def _features(self, images):
        return images - images.mean((2, 3), keepdim=True), ()


def starts(length, window, overlap):
    found = [0]
    while found[-1] + window < length:
        found.append(min(found[-1] + max(1, round(window * (1 - overlap))), length - window))
    return found


@torch.no_grad()
def reference(model, image, settings, scaled_size):
    def resize(logits, size):
        return F.interpolate(logits, size, mode="bilinear", align_corners=model.align_corners)

    inputs = torch.tensor((image - np.array(IMAGENET_MEAN)) / IMAGENET_STD).float().permute(2, 0, 1)[None]
    inputs = F.interpolate(inputs, scaled_size, mode="bilinear", antialias=True)
    if settings.inference == "whole":
        return resize(model(inputs).logits, image.shape[:2])[0]
    canvas, counts = torch.zeros(1, CLASSES, *scaled_size), torch.zeros(scaled_size)
    tall, wide = settings.window
    for top in starts(scaled_size[0], tall, settings.overlap):
        for left in starts(scaled_size[1], wide, settings.overlap):
            place = np.s_[..., top : top + tall, left : left + wide]
            canvas[place] += resize(model(inputs[place]).logits, inputs[place].shape[2:])
            counts[place] += 1
    return resize(canvas / counts, image.shape[:2])[0]


def sliding(window, overlap=1 / 3, **more):
    return SegmentationSettings(inference="sliding", window=window, overlap=overlap, **more)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("size", "settings", "scaled_size"),
    [
        ((37, 53), SegmentationSettings(), None),
        ((37, 64), SegmentationSettings(size_multiple=32), (64, 64)),
        ((40, 60), SegmentationSettings(short_side=20), (20, 30)),
        ((60, 40), SegmentationSettings(short_side=50), (75, 50)),
        ((10, 200), SegmentationSettings(short_side=20), (4, 80)),
        ((37, 53), sliding((16, 24)), None),
        ((32, 48), sliding((16, 24), 0), None),
        ((33, 49), sliding((16, 24), 0), None),
        ((21, 30), sliding((16, 24), 0.9), None),
        ((9, 53), sliding((16, 24)), None),
        ((37, 9), sliding((16, 24)), None),
        ((1, 1), sliding((16, 24)), None),
        ((40, 60), sliding((16, 24), short_side=30), (30, 45)),
        ((20, 30), sliding((16, 24), short_side=30), (30, 45)),
    ],
)
def test_labels_and_scores_match_a_full_canvas(size, settings, scaled_size, align_corners, monkeypatch):
    monkeypatch.setattr(
        segmentation_logits, "PIXELS_A_BATCH", 2 * 16 * 24
    )  # A row of windows takes several batches.
    rng, model = np.random.default_rng(0), Coarse(align_corners).eval()
    images = rng.integers(0, 256, (2, *size, 3), np.uint8)
    truth = rng.choice(np.array([*range(CLASSES), 255], np.uint8), (2, *size))
    runner = task_around(model, "segmentation", CLASSES, **asdict(settings))

    predicted = np.stack([runner.predict(Sample(image)) for image in images])
    logits = torch.stack([reference(model, image, settings, scaled_size or size) for image in images])
    chosen = logits.gather(1, torch.from_numpy(predicted).long()[:, None])[:, 0]
    torch.testing.assert_close(chosen, logits.amax(1), rtol=0, atol=1e-5)

    metric, expected = MeanIoU(CLASSES, align_corners=align_corners), np.zeros((CLASSES, CLASSES), int)
    runner.score(metric, list(map(Sample, images, truth)))
    np.add.at(expected, (truth[truth != 255], predicted[truth != 255]), 1)
    assert metric.confusion_matrix.tolist() == expected.tolist()


def test_an_image_too_large_to_take_whole_is_slid_over(monkeypatch):
    monkeypatch.setattr(segmentation_logits, "MOST_PIXELS_WHOLE", 1000)
    model, image = Coarse(False).eval(), np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)
    whole = SegmentationSettings(window=(16, 24), size_multiple=32)
    labels = task_around(model, "segmentation", CLASSES, **asdict(whole)).predict(Sample(image))
    assert (labels == reference(model, image, sliding((16, 24)), (37, 53)).argmax(0).numpy()).all()
