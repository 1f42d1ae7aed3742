"""Training steps on one whole 8000 x 5000 image, pasted together from the images of a dataset.

    python -m benchmarks.rotated_whole_image DOTA

The models are on ResNet-50, frozen as when pretrained, and take the step that `surefoot train` takes.
"""

import argparse
import math
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import Table, measure
from benchmarks.rotated_step import CLIP_NORM, DEVICE, as_if_pretrained
from benchmarks.trainer import training
from surefoot import list_models
from surefoot._engine.loader import Batch
from surefoot._engine.stepper import training_stream
from surefoot.data import open_dataset
from surefoot.data._rotated.dataset import BoxSample
from surefoot.models.layers._backbones import STRIDES

HEIGHT, WIDTH = 5000, 8000
LEAST_OBJECTS, LEAST_PAIRS = 2000, 2**31
RATE = 1e-4


def mosaic(samples: Sequence[BoxSample]) -> Batch:
    """Images side by side in rows. An object stays if its centre is inside."""
    canvas, boxes, labels = np.zeros((HEIGHT, WIDTH, 3), np.uint8), [], []
    top = left = bottom = 0
    for sample in cycle(samples):
        pixels = sample.image[: HEIGHT - top, : WIDTH - left]
        height, width = pixels.shape[:2]
        canvas[top : top + height, left : left + width] = pixels
        inside = (sample.boxes[:, :2] < (width, height)).all(1)
        boxes.append(sample.boxes[inside] + np.float32([left, top, 0, 0, 0]))
        labels.append(sample.labels[inside])
        left, bottom = left + width, max(bottom, top + height)
        if left == WIDTH:
            top, left = bottom, 0
        if top == HEIGHT:
            break
    batch = {"images": canvas, "boxes": np.concatenate(boxes), "labels": np.concatenate(labels)}
    return {key: torch.from_numpy(value)[None].to(DEVICE) for key, value in batch.items()}


def cell_count() -> int:
    height, width = (side + -side % STRIDES[-1] for side in (HEIGHT, WIDTH))
    return sum(
        math.ceil(height / stride) * math.ceil(width / stride) for stride in (*STRIDES, 2 * STRIDES[-1])
    )


def add_row(table: Table, name: str, classes: int, batch: Batch) -> None:
    model, losses = as_if_pretrained(name, classes), []
    with training_stream(DEVICE), training("rotated", model, batch, clip_norm=CLIP_NORM) as step:
        cost = measure(lambda: losses.append(step(RATE)[0].item()), warm_up=4)
    objects, anchors = batch["labels"].numel(), cell_count() * len(model.proposer.shapes)
    table.add(
        *(name, f"{objects:,}", f"{anchors:,}", f"{objects * anchors / LEAST_PAIRS:.1f}"),
        *(f"{cost.milliseconds:.0f}", f"{cost.peak_bytes / 2**30:.1f}"),
        f"{losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps",
        met=objects >= LEAST_OBJECTS and objects * anchors > LEAST_PAIRS and math.isfinite(sum(losses)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a dataset of rotated boxes")
    parser.add_argument("models", nargs="*", default=list_models("rotated"))
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.data)
    batch = mosaic(dataset.split("train"))
    table = Table("Model", "Objects", "Anchors", "Pairs / 2^31", "Step, ms", "Peak GiB", "Loss")
    for name in arguments.models:
        add_row(table, name, len(dataset.classes), batch)
    table.finish()


if __name__ == "__main__":
    main()
