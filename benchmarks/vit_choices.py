"""`vit_segmenter`'s decoder and recipe beside others, on stretches of CamVid's `train` that are held out.

A variant is settings, as in "stride=12 loss=ce". It may also name a `decoder`, `drop_path` and how many
`images` to use.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.layers import DropPath
from torch import Tensor, nn

from benchmarks.measure import Table
from surefoot._engine.building import backbone_parameters, placed
from surefoot._engine.inference import prefetch
from surefoot._engine.loader import Batches
from surefoot._engine.optimizer import Optimizer, learning_rate
from surefoot._engine.setup import Request, Training, set_up
from surefoot._engine.stepper import Stepper, seed_batch, training_stream
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World, join_world
from surefoot._runtime.checks import deferred_checks
from surefoot._tasks.jobs import TASKS, check_settings
from surefoot.data import Dataset, open_dataset
from surefoot.models._families.vit_segmenter import Head
from surefoot.models._spec import model_spec
from surefoot.models.layers import ConvNorm
from surefoot.models.layers._blocks import initialise_predictor
from surefoot.models.layers._heads import SegmentationHead
from surefoot.ops import resize_bilinear

# Places among the names in order. Neighbouring frames are near duplicates, so a few more are left unused.
HELD_OUT = (range(42, 62), range(142, 163), range(196, 220), range(328, 346))
GAP = 3
DECODERS = ("half", "full", "linear", "subpixel", "tokens", "bilinear", "wide", "alone")
# Where the search began. Each variant changes one thing.
START = "steps=400 batch_size=4 decoder=half backbone_lr_scale=0.1 rare_class_sampling=0"
VARIANTS = [
    "",
    *(f"decoder={name}" for name in DECODERS[1:]),
    *(
        "backbone_lr_scale=0.03",
        "backbone_lr_scale=0.3",
        "stride=6",
        "stride=12",
        "loss=ce",
        "loss=ce+lovasz",
    ),
]


class Alternative(nn.Module):
    """Two doublings of the tokens' map, learnt or bilinear, with or without the image."""

    def __init__(self, channels: int, width: int, *, learnt: bool = True, skips: bool = True) -> None:
        super().__init__()
        self.project = ConvNorm(channels, 256, 1)
        self.split = ConvNorm(256, 2 * width * (4 if learnt else 1), 3)
        self.learnt, self.skips = learnt, skips
        if skips:
            self.fine = nn.Sequential(ConvNorm(3, 32, 3, stride=2), ConvNorm(32, 32, 3))
            self.medium = ConvNorm(32, 64, 3, stride=2)
        self.medium_fusion = ConvNorm(2 * width + 64 * skips, 2 * width, 3)
        self.fine_fusion = nn.Sequential(
            ConvNorm(2 * width + 32 * skips, width, 3), ConvNorm(width, width, 3, relu=False)
        )

    def forward(self, features: list[Tensor]) -> Tensor:
        tokens, images = features
        x = self.split(self.project(tokens))
        x = shuffled(x) if self.learnt else doubled(x)
        if not self.skips:
            return self.fine_fusion(doubled(self.medium_fusion(x)))
        fine = self.fine(images)
        x = self.medium_fusion(torch.cat([x, self.medium(fine)], dim=1))
        return self.fine_fusion(torch.cat([doubled(x), fine], dim=1))


class Linear(nn.Conv2d):
    """Each token gives the logits of `cells` x `cells`."""

    def __init__(self, channels: int, classes: int, cells: int) -> None:
        super().__init__(channels, classes * cells**2, 1)
        initialise_predictor(self, deviation=0.003)
        self.cells = cells

    def forward(self, features: list[Tensor]) -> Tensor:
        return shuffled(super().forward(features[0]), self.cells)


def shuffled(x: Tensor, cells: int = 2) -> Tensor:
    return nn.functional.pixel_shuffle(x, cells).contiguous(memory_format=torch.channels_last)


def doubled(x: Tensor) -> Tensor:
    return resize_bilinear(x, (2 * x.shape[2], 2 * x.shape[3]))


def other_head(name: str, channels: int, classes: int) -> nn.Module:
    """The decoder "full" is the model's own, and "half" that with logits at half size."""
    if name not in DECODERS:
        raise SystemExit(f"decoder is {name}, but must be one of {', '.join(DECODERS)}")
    if name in ("linear", "subpixel"):
        return Linear(channels, classes, 1 if name == "linear" else 4)
    width = 64 if name == "wide" else 32
    body = Alternative(channels, width, learnt=name != "bilinear", skips=name != "tokens")
    nn.init.constant_(body.fine_fusion[-1].bn.weight, 1 if name == "alone" else 4)
    if name == "alone":
        return SegmentationHead(body, width, classes, dropout=0)
    return Head(body, width, channels, classes, split=name == "full")


def split(data: Path) -> tuple[list[Any], list[Any], list[str]]:
    dataset = open_dataset(data)
    samples = sorted(dataset.split("train"), key=lambda sample: sample.name)
    pairs = [(sample.image, sample.mask) for sample in samples]
    near = {place for one in HELD_OUT for place in range(one.start - GAP, one.stop + GAP)}
    kept = [pair for place, pair in enumerate(pairs) if place not in near]
    return kept, [pairs[place] for one in HELD_OUT for place in one], list(dataset.classes)


def prepared(
    values: dict[str, str], train: list[Any], val: list[Any], classes: list[str], world: World
) -> Training:
    spec, dataset = model_spec("vit_segmenter"), Dataset({"train": train, "val": val}, classes)
    dataset.task = spec.task
    request = Request(TASKS[spec.task], spec, dataset, None, check_settings(spec, values))
    return set_up(request, None, world, Terminal(quiet=True))


def trial(values: dict[str, str], data: tuple[list[Any], list[Any], list[str]], world: World) -> list[str]:
    """The trainer's steps, without its files."""
    kept, held_out, classes = data
    decoder, count = values.pop("decoder", None), int(values.pop("images", len(kept)))
    drop = float(values.pop("drop_path", 0))
    chosen = [kept[place] for place in np.linspace(0, len(kept) - 1, count).round().astype(int)]
    training = prepared(values, chosen, held_out, classes, world)
    task, model, settings = training.task, training.task.model, training.task.settings
    if decoder:
        model.head = placed(other_head(decoder, model.backbone.channels, len(classes)), world)
    for depth, block in enumerate(model.backbone.body.blocks if drop else ()):
        block.drop_path1 = block.drop_path2 = DropPath(drop * depth / (len(model.backbone.body.blocks) - 1))
    optimizer = Optimizer(task.in_training_mode(), settings, backbone_parameters(model))
    stepper, steps, started = Stepper(task, optimizer), settings.total_steps(count), time.perf_counter()
    with deferred_checks():
        for step, batch in enumerate(prefetch(Batches(training.data, settings, world).load, range(steps), 2)):
            seed_batch(settings.seed, step, world.device)
            stepper(batch, learning_rate(settings, step, steps))
    stepper.close()
    assert not optimizer.halted and training.validation
    seconds = time.perf_counter() - started
    model.eval()
    scores = training.validation.scores().to_json()
    each = " ".join(f"{one['iou']:.0f}" for one in scores["per_class"].values())
    return [f"{steps:,}", f"{scores['miou']:.2f}", each, f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--shared", default=START, help="settings of every variant")
    arguments = parser.parse_args()
    data = split(arguments.data)
    with join_world(None) as world, training_stream(world.device):
        table = Table("Variant", "Steps", "mIoU", "IoU by class", "Seconds", hardware=world.hardware)
        for variant in arguments.variants:
            values = dict(word.split("=") for word in f"{arguments.shared} {variant}".split())
            table.add(variant or "as shared", *trial(values, data, world))


if __name__ == "__main__":
    main()
