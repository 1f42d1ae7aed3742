"""How well an R-CNN's anchors and crops suit a dataset's training objects, with fixed and fitted sizes.

It needs no GPU, and trains nothing.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from surefoot import ops
from surefoot._engine.loader import Batches
from surefoot._engine.setup import Request, set_up
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks.rotated import RotatedDetection
from surefoot.models._spec import model_spec

PLANS = {"fixed": {"resize": 1, "model.anchor_size": 32}, "fitted": {}}
QUICK = {"model.backbone": "test_resnet", "model.width": 8, "model.head_width": 8, "colour_jitter": 0}
STEPS, POSITIVE_IOU, FINEST_STRIDE = 60, 0.7, 4


def describe(model: str, data: Path, values: dict[str, object]) -> dict[str, str]:
    world = World(torch.device("cpu"))
    request = Request(RotatedDetection, model_spec(model), data, None, QUICK | values)
    training = set_up(request, None, world, Terminal(quiet=True))
    task, rpn, rows, padding = training.task, training.task.model.proposer, [], []
    height, width = task.settings.crop
    levels = [torch.empty(0, 0, -(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32, 64)]
    anchors, batches = rpn.anchor_generator(levels), Batches(training.data, task.settings, world)
    for step in range(STEPS):
        batch = batches.load(step)
        padding.append((batch["images"].numpy() == task.bands.padding).all(-1).mean())
        boxes = batch["boxes"][batch["labels"] >= 0]
        ious = ops.box_iou_rotated(rpn._compared(boxes), anchors)
        best = ious.amax(1)
        positives = (ious >= best.clamp(max=POSITIVE_IOU)[:, None]).sum(1)
        rows.append(np.column_stack([best, positives, boxes[:, 2:4].prod(1), boxes[:, 2:4].amin(1)]))
    best, positives, areas, sides = np.concatenate(rows).T
    small, cells = areas <= np.quantile(areas, 1 / 3), sides / FINEST_STRIDE
    return {
        "resize, anchor_size": f"{task.settings.resize:g}, {task.model.options['anchor_size']}",
        "objects": f"{len(best)}",
        "best IoU under 0.5": f"{(best < 0.5).mean():.0%}",
        "best IoU under 0.3": f"{(best < 0.3).mean():.0%}",
        "smallest third, median best IoU": f"{np.median(best[small]):.2f}",
        "positives: smallest third, rest": f"{positives[small].mean():.1f}, {positives[~small].mean():.1f}",
        "under 3 cells wide": f"{(cells < 3).mean():.0%}",
        "padding": f"{np.mean(padding):.0%}",
        "crops an epoch": f"{len(training.data):,} of {height} x {width}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="oriented_rcnn")
    arguments = parser.parse_args()
    for name, values in PLANS.items():
        print(name, describe(arguments.model, arguments.data, values), flush=True)


if __name__ == "__main__":
    main()
