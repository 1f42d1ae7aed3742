"""A LiDAR detector small enough to train in a test, and data for it."""

import numpy as np
import pytest

from surefoot._demo.lidar import POINT_RANGE, generate_streets
from surefoot.data import open_dataset
from tests.cli.program import surefoot, training
from tests.data.lidar.trees import plain_frame

SMALL = {"point_range": list(POINT_RANGE), "pillar_size": 0.4, "width": 8, "depths": [1, 0, 0]}


def small_training(data, out, *flags, **settings):
    return training(data, out, *flags, model="pointpillars", **{**SMALL, "crop": ..., **settings})


def train_small(*arguments, **settings):
    return surefoot(*small_training(*arguments, **settings))


def as_plain_folder(kitti, root, shift=(0, 0, 0)):
    """The same frames with no cameras, and with the sensor at `shift`."""
    dataset = open_dataset(kitti)
    for split, frames in dataset.splits.items():
        for frame in frames:
            boxes = (frame.boxes + np.pad(shift, (0, 4))).tolist()
            lines = [
                " ".join([*map(str, box), dataset.classes[one]])
                for box, one in zip(boxes, frame.labels, strict=True)
            ]
            plain_frame(root / split, frame.name, "\n".join(lines), frame.points + np.pad(shift, (0, 1)))
    return root


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    generate_streets(folder, train=4, val=3)
    return folder
