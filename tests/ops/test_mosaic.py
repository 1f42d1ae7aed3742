"""The kernel that makes detectors' training crops, beside OpenCV."""

from copy import copy

import cv2
import numpy as np
import pytest
import torch

from surefoot._demo.rotated import generate_harbours
from surefoot._engine.user_code import Source
from surefoot._tasks.box_batches import BoxData
from surefoot._tasks.box_pixels import finished
from surefoot._tasks.rotated import RotatedSettings
from surefoot.data import Dataset, Sample, open_dataset
from surefoot.data._registry import checked

CROP = (34, 40)


def smooth(height, width):
    spots = np.random.default_rng(height).integers(256, size=(3, 4, 3), dtype=np.uint8)
    image = cv2.resize(spots, (width, height), interpolation=cv2.INTER_CUBIC)
    return Sample(image, boxes=[[width / 2, height / 2, 12, 6, 0.3]], labels=[0])


def check_kernel(device, crops=2, scale=(0.5, 1.5), most_error=2):
    """The last image is too large to be sent whole."""
    dataset = Dataset({"train": [smooth(20, 30), smooth(60, 50), smooth(90, 100)]}, ["ship"])
    dataset.task = "rotated"
    settings = RotatedSettings(crop=CROP, scale=scale, mosaic=0.7, mixup=0.5)
    plain = BoxData(Source(checked(dataset), "train"), settings)
    halved = copy(plain)
    halved._leaves_pixels = True
    right, ours = (
        data.batch([(seed % len(data), np.random.default_rng(seed)) for seed in range(crops)])
        for data in (plain, halved)
    )
    ours = finished(ours, None, CROP, torch.device(device))
    assert torch.equal(ours["boxes"], right["boxes"]) and torch.equal(ours["labels"], right["labels"])
    errors = (ours["images"].cpu().float() - right["images"]).abs()
    assert errors.quantile(0.9) <= most_error and errors.mean() < most_error / 2


def test_interpreted_kernel_matches_opencv(interpreter):
    assert interpreter.run(check_kernel, "cpu")


@pytest.mark.gpu
def test_kernel_matches_opencv():
    check_kernel("cuda", crops=32)
    check_kernel("cuda", crops=32, scale=(0.3, 0.45), most_error=12)  # OpenCV shrinks, and then warps.


@pytest.mark.gpu
def test_images_held_on_the_gpu_give_the_batches_of_those_that_are_sent(tmp_path):
    generate_harbours(tmp_path, train=4, val=1)

    def batch(**settings):
        settings = RotatedSettings(crop=(256, 256), mosaic=1, mixup=0.5, **settings)
        data, finish = BoxData(Source(open_dataset(tmp_path), "train"), settings).split_for(
            torch.device("cuda")
        )
        half = data.batch([(index, np.random.default_rng(index)) for index in range(4)])
        return len(half["pixels"]), finish(half)

    (unsent, held), (count, sent) = batch(), batch(decoded_cache=None)
    assert unsent == 0 < count and all(torch.equal(held[name], sent[name]) for name in held)
