"""A rotated detector small enough to train in a test, and data for it."""

import pytest

from surefoot._demo.rotated import generate_harbours
from tests.cli.program import surefoot, training

MODELS = ["oriented_rcnn", "rotated_faster_rcnn"]
SMALL = {"backbone": "test_resnet", "width": 16, "head_width": 32, "proposals": 32, "samples": 32, "crop": 64}


def small_training(data, out, *flags, model="oriented_rcnn", **settings):
    return training(data, out, *flags, model=model, **{**SMALL, **settings})


def train_small(*arguments, **settings):
    return surefoot(*small_training(*arguments, **settings))


@pytest.fixture(scope="session")
def harbours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harbours")
    generate_harbours(folder, train=4, val=3)
    return folder
