"""Mosaic and mixup, for both kinds of box."""

import pickle
import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import surefoot
from surefoot import ops
from surefoot._engine.loader import Batches
from surefoot._engine.user_code import Source
from surefoot._engine.world import World
from surefoot._tasks.box_batches import BoxData
from surefoot._tasks.rotated import RotatedSettings
from surefoot.data import Sample, open_dataset
from surefoot.data._rotated.dataset import BoxSample
from surefoot.structures import Detections
from tests.cli.program import assert_same_weights
from tests.tasks.test_axis_aligned import QUICK, Blobs

pytestmark = pytest.mark.usefixtures("no_report")
BRIGHT = {"crop": (96, 128), "colour_jitter": 0, "close_mosaic": 0, "pictures": False}


class Recorder(Blobs):
    """It keeps the labels too, and its weights depend on all that it sees."""

    def forward(self, images, boxes=None, labels=None, **_):
        if not self.training:
            return [Detections(torch.zeros(0, self.width), torch.zeros(0), torch.zeros(0).long())] * len(
                images
            )
        self.width = boxes.shape[-1]
        self.seen += [
            (image, own[real >= 0], real[real >= 0])
            for image, own, real in zip(images, boxes, labels, strict=True)
        ]
        return {"loss": (self.weight.sum() - images.mean() - boxes.mean()) ** 2}


def coloured(task, dtype=np.uint8):
    """Three images of one object each, which is bright in the band of its class."""
    for label in range(3):
        image = np.zeros((40 + 10 * label, 60, 3), dtype)
        image[14:24, 20:36, label] = 255
        box = [20, 14, 36, 24] if task == "detection" else [28, 19, 16, 10, 0]
        yield Sample(image, boxes=[box], labels=[label])


def seen(run, task="detection", dtype=np.uint8, **settings):
    data, model = {"train": list(coloured(task, dtype))}, Recorder()
    model.load_state_dict({name: torch.zeros_like(one) for name, one in model.state_dict().items()})
    surefoot.train(model, data, run, classes=list("rgb"), **QUICK | BRIGHT | {"task": task} | settings)
    return model.seen[QUICK["batch_size"] :]  # The first batch only tries the model out.


def covered(boxes, size):
    boxes = boxes if boxes.shape[1] == 5 else ops.convert_boxes(boxes, "xyxy", "surefoot")
    mask = np.zeros(size, np.uint8)
    for corners in ops.box_corners(boxes).numpy():
        cv2.fillConvexPoly(mask, np.round((corners - 0.5) * 16).astype(np.int32), 1, shift=4)
    return mask


@pytest.mark.parametrize(("task", "dtype"), [("detection", np.uint8), ("rotated", np.float32)])
def test_a_mosaics_boxes_lie_on_its_objects(task, dtype, tmp_path):
    scaling = {"mean": (100, 100, 100), "std": (50, 50, 50), "scale": (0.4, 1.2), "rotate90": True}
    near = np.ones((5, 5), np.uint8)
    for image, boxes, labels in seen(tmp_path, task, dtype, mosaic=1, steps=6, **scaling):
        assert len(boxes) == 4
        for label, band in enumerate(image.numpy()):
            bright, boxed = (band > 0.5).astype(np.uint8), covered(boxes[labels == label], band.shape)
            assert (bright <= cv2.dilate(boxed, near)).all()
            assert (boxed <= cv2.dilate(bright, near)).all()


def test_mixup_keeps_the_boxes_of_both_at_half_their_brightness(tmp_path):
    levels = set()
    for image, boxes, labels in seen(tmp_path, mixup=1, steps=3, scale=(1, 1), mean=(0, 0, 0), std=(1, 1, 1)):
        assert len(boxes) == 2
        for (left, top, right, bottom), label in zip(boxes.long(), labels, strict=True):
            levels |= set(image[label, top:bottom, left:right].unique().tolist())
    assert min(levels) == 128


def test_the_last_steps_are_plain_and_resuming_is_exact(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    length = {"steps": 4, "accumulate": 2, "checkpoint_every": 2}
    settings = {"mosaic": 1, "mixup": 1, "close_mosaic": 0.25, **length}
    mixed, plain = seen(whole, **settings), seen(tmp_path / "plain", **length)
    assert [len(labels) for *_, labels in mixed] == [5] * 12 + [1] * 4
    assert all(torch.equal(one[0], other[0]) for one, other in zip(mixed[12:], plain[12:], strict=True))
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("model.*", "checkpoint-*4.*"))
    assert len(seen(broken, resume=True, **settings)) == 8
    assert_same_weights(whole, broken)


def test_holding_the_images_in_memory_changes_no_batch(harbours):
    data = BoxData(Source(open_dataset(harbours), "train"), RotatedSettings(crop=(64, 64), mosaic=1))
    held, _ = data.split_for(torch.device("cpu"))
    sent = pickle.dumps(held)
    assert len(sent) < 128 * 128 * 3
    first, second = (data.batch([(0, np.random.default_rng(0))]) for data in (held, pickle.loads(sent)))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_a_large_datasets_mosaics_share_their_images_alike_on_any_number_of_ranks(harbours, monkeypatch):
    read, windows = [], BoxSample.windows
    monkeypatch.setattr("surefoot._tasks.box_batches._MOST_BYTES_HELD", 0)
    monkeypatch.setattr(BoxSample, "windows", lambda sample: read.append(sample.name) or windows(sample))
    settings = RotatedSettings(crop=(64, 64), mosaic=1, mixup=1, batch_size=2, steps=9)
    data, _ = BoxData(Source(open_dataset(harbours), "train"), settings).split_for(cpu := torch.device("cpu"))
    read.clear()
    whole = (batches := Batches(data, settings, World(cpu))).load(0)
    assert sorted(read) == sorted(set(batches.names(0)))
    halves = [Batches(data, settings, SimpleNamespace(size=2, rank=rank)).load(0) for rank in range(2)]
    assert torch.equal(whole["images"], torch.cat([half["images"] for half in halves]))


def test_the_last_steps_may_be_neither_rotated_nor_mirrored(tmp_path):
    crops = seen(tmp_path, "rotated", steps=4, close_rotation=0.5, rotate_probability=1, scale=(1, 1))
    assert [bool(boxes[0, 4] == 0) for _, boxes, _ in crops] == [False] * 4 + [True] * 4
