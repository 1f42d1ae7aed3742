"""The size at which a detector sees images, and the anchors that follow from it."""

import numpy as np
import pytest
import torch

import surefoot
from surefoot.data import Dataset, Sample
from tests.cli.program import read_json
from tests.tasks.parts import training_of
from tests.tasks.rotated import SMALL
from tests.tasks.test_axis_aligned import BOXES, Blobs, painted, trained_on

pytestmark = pytest.mark.usefixtures("no_report")
TINY = {name: value for name, value in SMALL.items() if name != "crop"}


def photo(times):
    boxes = np.multiply(BOXES, times).astype(int)
    return Sample(painted(boxes, (int(64 * times), int(96 * times))), boxes=boxes, labels=[0, 0])


def ships(side, size=(96, 128)):
    return {
        "train": [Sample(np.zeros((*size, 3), np.uint8), boxes=[[40, 40, 3 * side, side, 0]], labels=[0])]
    }


def test_long_side_gives_photos_one_size_in_training_scoring_and_fine_tuning(tmp_path):
    photos, plain = [photo(0.5), photo(3)], {"scale": (1, 1), "flip": False}
    trained_on(photos, tmp_path / "run", model := Blobs(), long_side=96, **plain)
    trained_on(photos, tmp_path / "tuned", tuned := Blobs(), pretrained=str(tmp_path / "run"), **plain)
    for image, boxes in model.seen + tuned.seen:
        assert image.shape == (3, 96, 96)
        assert (boxes[:, 2:] - boxes[:, :2]).tolist() == [[20, 8], [40, 40]]
        assert torch.equal(model.found(image).boxes, boxes)
    trained = surefoot.load(tmp_path / "run", Blobs(margin=1), device="cpu")
    for times in 0.5, 1, 3:
        expected = times * np.add(BOXES, [-1, -1, 1, 1])
        assert trained.predict(photo(times).image).boxes.numpy() == pytest.approx(expected)
    unresized = surefoot.load(tmp_path / "run", Blobs(margin=1), device="cpu", long_side=None)
    assert unresized.predict(photo(3).image).boxes[0].tolist() == [29, 17, 91, 43]


@pytest.mark.parametrize(
    ("side", "size", "given", "resize", "anchor_size"),
    [
        (8, (96, 128), {}, 1.5, 32),
        (2, (96, 128), {}, 2, 12),
        (13, (96, 128), {}, 1, 32),
        (5, (96, 1000), {}, 1, 16),
        (5, (96, 128), {"resize": 1}, 1, 16),
        (5, (96, 128), {"long_side": 192}, 1, 24),
        (5, (96, 128), {"crop": 64}, 1, 16),
        (5, (96, 128), {"anchor_size": 40}, 1, 40),
    ],
)
def test_sizes_follow_small_objects_unless_they_are_given(side, size, given, resize, anchor_size):
    data = Dataset(ships(side, size), ["ship"])
    data.task = "rotated"
    training = training_of("oriented_rcnn", data, **TINY, **given)
    assert (training.task.settings.resize, training.description["options"]["anchor_size"]) == (
        resize,
        anchor_size,
    )


def test_fitted_sizes_are_said_stored_and_kept_on_resuming(tmp_path, capsys):
    settings = {"classes": ["ship"], "device": "cpu", "batch_size": 1, "resize": "auto", "mosaic": 0, **TINY}
    surefoot.train("oriented_rcnn", ships(2), tmp_path, steps=1, **settings)
    surefoot.train("oriented_rcnn", ships(2), tmp_path, steps=2, resume=True, **settings)
    assert capsys.readouterr().err.count("192 x 256, from images resized by 2\nAnchors: from 12 pixels") == 2
    record = read_json(tmp_path / "run.json")
    assert (record["settings"]["resize"], record["options"]["anchor_size"]) == (2, 12)
