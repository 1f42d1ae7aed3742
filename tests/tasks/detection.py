"""Data with axis-aligned boxes, and a detector small enough to train in a test."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from surefoot._demo.rotated import generate_harbours
from surefoot.models.layers import multiclass_nms

STRIDE = 8


class TinyDetector(nn.Sequential):
    """Each cell predicts the first box that holds its centre."""

    def __init__(self, num_classes, width: int = 16, in_channels: int = 3):
        blocks = [
            layer
            for inputs, stride in ((in_channels, 2), (width, 2), (width, 2), (width, 1), (width, 1))
            for layer in (nn.Conv2d(inputs, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU())
        ]
        super().__init__(*blocks, nn.Conv2d(width, 4 + num_classes, 1))

    def forward(self, images, boxes=None, labels=None, *, score_threshold=0.05, nms_threshold=0.65):
        maps = super().forward(images).float()
        ys, xs = (STRIDE * (torch.arange(side, device=maps.device) + 0.5) for side in maps.shape[2:])
        centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1)
        cells = maps.flatten(2).transpose(1, 2)
        reach, logits = 2 * STRIDE * cells[..., :4].exp(), cells[..., 4:] - 2
        found = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)
        if not self.training:
            scores, classes = logits.sigmoid().max(-1)
            return multiclass_nms(found, scores, classes, nms_threshold, 100, valid=scores > score_threshold)
        inside = (centres[:, None] > boxes[:, None, :, :2]) & (centres[:, None] < boxes[:, None, :, 2:])
        is_object, rows = (inside.all(-1) & (labels[:, None] >= 0)).float().max(-1)
        wanted = F.one_hot(labels.gather(1, rows).clamp(min=0), logits.shape[-1]) * is_object[..., None]
        errors = (found - boxes.gather(1, rows[..., None].expand(-1, -1, 4))).abs().mean(-1) / STRIDE
        return {
            "class": 10 * F.binary_cross_entropy_with_logits(logits, wanted),
            "box": (errors * is_object).sum() / is_object.sum().clamp(min=1),
        }


@pytest.fixture(scope="session")
def boxed_harbours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxed_harbours")
    generate_harbours(folder, train=4, val=3, axis_aligned=True)
    return folder
