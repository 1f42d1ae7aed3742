"""Trains mmsegmentation's Fast-SCNN on CamVid from scratch, and prints its scores as JSON.

3,000 steps of 16 crops of 352 x 480, AdamW at 3e-3 in one cycle. The data is held and augmented on the GPU,
so loading costs the peer nothing.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers import mmsegmentation
from surefoot._tasks.inputs import Normalizer
from surefoot.data._registry import open_dataset
from surefoot.data._segmentation.dataset import SegmentationDataset
from surefoot.metrics._iou import segmentation_scores

STEPS, BATCH, CROP = 3000, 16, (352, 480)
DEVICE = torch.device("cuda")


def load(dataset: SegmentationDataset, split: str) -> list[Tensor]:
    pairs = [(sample.image, sample.mask) for sample in dataset.split(split)]
    return [torch.from_numpy(np.stack(arrays)).to(DEVICE) for arrays in zip(*pairs, strict=True)]


def random_crops(images: Tensor, labels: Tensor, normalize: Normalizer) -> tuple[Tensor, Tensor]:
    """Scale by 0.75 to 1.75, shift, flip and change the brightness."""
    picks = torch.randint(len(images), (BATCH,), device=DEVICE)
    scale, flip, brightness, across, down = torch.rand(5, BATCH, device=DEVICE)
    wide, tall = (CROP[axis] / images.shape[1 + axis] / (0.75 + scale) for axis in (1, 0))
    zero = torch.zeros_like(wide)
    rows = (
        *(wide * torch.where(flip < 0.5, -1, 1), zero, (2 * across - 1) * (1 - wide).abs()),
        *(zero, tall, (2 * down - 1) * (1 - tall).abs()),
    )
    grid = F.affine_grid(torch.stack(rows, 1).view(BATCH, 2, 3), [BATCH, 3, *CROP], align_corners=False)
    lit = normalize((images[picks] * (0.7 + 0.6 * brightness)[:, None, None, None]).clamp(max=255))
    masks = F.grid_sample(labels[picks, None].float() - 255, grid, "nearest", align_corners=False) + 255
    return F.grid_sample(lit, grid, align_corners=False).contiguous(), masks[:, 0].long()


def main(data: Path, steps: int = STEPS) -> None:
    torch.manual_seed(0)
    dataset, normalize = open_dataset(data), Normalizer(DEVICE)
    classes = len(dataset.classes)
    model = mmsegmentation.build("fast_scnn", classes).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    training = load(dataset, "train")

    started = time.perf_counter()
    for _ in range(steps):
        images, masks = random_crops(*training, normalize)
        model.parse_losses(model.loss(images, mmsegmentation.batch(images, masks)))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.cuda.synchronize()
    loop_seconds = time.perf_counter() - started

    scores = {"miou": miou(model, dataset, None), "stretched_miou": miou(model, dataset, (384, 480))}
    print(json.dumps({**scores, "loop_seconds": loop_seconds}))


@torch.no_grad()
def miou(model: torch.nn.Module, dataset: SegmentationDataset, size: tuple[int, int] | None) -> float:
    """On whole images, as they are or stretched to `size` as Surefoot's `size_multiple` does."""
    classes, normalize = len(dataset.classes), Normalizer(DEVICE)
    confusion = torch.zeros(classes**2, dtype=torch.int64, device=DEVICE)
    for image, truth in zip(*load(dataset, "val"), strict=True):
        inputs = F.interpolate(normalize(image[None]), size or truth.shape, mode="bilinear").contiguous()
        logits = F.interpolate(model.eval()(inputs, mode="tensor"), truth.shape, mode="bilinear")
        pairs = truth.long() * classes + logits[0].argmax(0)
        confusion += pairs[truth != 255].bincount(minlength=classes**2)
    return segmentation_scores(confusion.view(classes, classes).cpu().numpy(), dataset.classes)["miou"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
