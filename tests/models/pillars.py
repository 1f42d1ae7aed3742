"""A small PointPillars, and scenes for it."""

import math

import torch

from surefoot import create_model
from surefoot.models.layers._anchors import KITTI_ANCHORS

RANGE = (0, -5.12, -3, 12.8, 5.12, 1)


def tiny(classes=3, **options):
    torch.manual_seed(0)
    defaults = {"point_range": RANGE, "width": 8, "depths": (1, 0, 0), "max_points": 4}
    return create_model("pointpillars", classes, **defaults | options)


def scene(batch=2, classes=3, objects=6, bounds=RANGE, device="cpu"):
    """Padded points, boxes and labels. Points crowd into the boxes, and some lie outside the range."""
    generator = torch.Generator().manual_seed(1)

    def uniform(*shape):
        return torch.rand(batch, *shape, generator=generator)

    low, high = torch.tensor(bounds).float().view(2, 3)
    labels = (uniform(objects) * classes).long()
    sides = torch.tensor([anchor[:3] for anchor in KITTI_ANCHORS.values()])[(labels - classes) % 3]
    centres = low + (high - low) * uniform(objects, 3)
    boxes = torch.cat([centres, sides * (0.6 + 0.8 * uniform(objects, 3)), 14 * uniform(objects, 1) - 7], -1)
    crowds = (centres[:, :, None] + 0.5 * uniform(objects, 60, 3) - 0.25).flatten(1, 2)
    xyz = torch.cat([crowds, low - 0.5 + (high - low + 1) * uniform(300, 3)], 1).round(decimals=3)
    points = torch.cat([xyz, uniform(xyz.shape[1], 1)], -1)
    points[1:, -100:], labels[1:, -2:] = math.nan, -1
    return points.to(device), boxes.to(device), labels.to(device)


def gradients(model, *batch):
    model.zero_grad()
    losses = model(*batch)
    losses["loss"].backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}
