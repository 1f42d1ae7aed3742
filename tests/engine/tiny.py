"""Runs that take a few milliseconds, with batch norm and dropout so that an inexact resume shows."""

import torch
from torch import nn

import surefoot
from surefoot._engine import retry
from tests.cli.program import training
from tests.data.tasks import add_sample
from tests.tasks import lidar, points, rotated

PLAN = {"steps": 5, "batch_size": 2, "crop": 8, "ema": 0.5, "log_every": 1, "device": "cpu"}
# For each task, the words that train a small model on `dataset`.
COMMANDS = {
    "segmentation": training,
    "rotated": rotated.small_training,
    "lidar": lambda *words, **settings: lidar.small_training(
        *words, **settings, point_range=[6.4, -3.2, -3, 12.8, 3.2, 1]
    ),
    "points": lambda *words, **settings: points.small_training(*words, **settings, model="sparse_unet"),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, 2, 1))


def train(data, out, model=None, **settings):
    return surefoot.train(model or network(), data, out, **PLAN | settings)


def dataset(root, task="segmentation"):
    """Samples 0 to 5 are for training, and 6 and 7 for validation."""
    for number in range(8):
        add_sample(task, root, number, "train" if number < 6 else "val", shifted=number % 2 == 1)
    return root


def without_pauses(assign=setattr):
    assign(retry, "_PAUSES", (0, 0))
