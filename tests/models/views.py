"""Tiny point models, and batches for them."""

import torch
import torch.nn.functional as F

from surefoot import create_model
from surefoot.structures import SparseTensor, ViewMapping

TINY = {"stem_width": 8, "widths": (8, 12), "depths": (1, 2), "decoder_widths": (12, 8, 4)}
TINY_VIEWS = {"backbone": "test_resnet", "view_widths": (4, 8)}
CLASSES, SIZE = 3, (32, 40)


def tiny(name="deepviewagg", **options):
    torch.manual_seed(0)
    return create_model(name, CLASSES, **TINY | (TINY_VIEWS if name == "deepviewagg" else {}) | options)


def random_mapping(counts, images):
    generator, views = torch.Generator().manual_seed(sum(counts)), sum(counts)
    return ViewMapping(
        F.pad(torch.tensor(counts, dtype=torch.int64).cumsum(0), (1, 0)),
        torch.randint(max(images, 1), (views,), generator=generator),
        torch.rand(views, 2, generator=generator) * (torch.tensor(SIZE[::-1]) - 1),
        torch.rand(views, 8, generator=generator),
        images,
    )


def batch(samples, device="cpu", dtype=torch.float32, first=0):
    """A sample is its voxels' numbers of views, and its number of images."""
    coords, features, pictures = [], [], []
    for number, (counts, images) in enumerate(samples, first):
        generator = torch.Generator().manual_seed(number)
        cells = torch.cartesian_prod(*[torch.arange(-3, 3)] * 3)[torch.randperm(216, generator=generator)]
        coords.append(F.pad(cells[: len(counts)], (1, 0), value=number).int())
        features.append(torch.randn(len(counts), 1, generator=generator))
        pictures.append(torch.randn(images, 3, *SIZE, generator=generator))
    voxels = SparseTensor(torch.cat(features).to(device, dtype), torch.cat(coords).to(device))
    mapping = ViewMapping.cat([random_mapping(*sample) for sample in samples])
    return voxels, torch.cat(pictures).to(device, dtype), mapping.to(device)
