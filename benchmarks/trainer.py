"""The step that `surefoot train` takes, on a model and a batch that a benchmark made."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from surefoot import deferred_checks
from surefoot._engine.loader import Batch
from surefoot._engine.optimizer import MovingAverage, Optimizer
from surefoot._engine.stepper import Stepper
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks.inputs import IMAGENET_MEAN, IMAGENET_STD
from surefoot._tasks.jobs import TASKS
from surefoot.models._spec import ModelSpec


@contextmanager
def training(task: str, model: Any, batch: Batch, **settings: Any) -> Iterator[Callable[[float], Tensor]]:
    """Yields a function from the learning rate to the step's values. Use it in a `training_stream`."""
    kind, world = TASKS[task], World(next(model.parameters()).device)
    description = {
        "classes": list(map(str, range(model.num_classes))),
        "options": model.options,
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
        "palette": [],
        "ignore_index": 255,
    }
    spec = ModelSpec(type(model).__name__, nn.Identity, task, cuda_graph=True)
    built = kind(spec, model.train(), kind.settings_type(**settings), description, world, Terminal())
    average, steps = MovingAverage(model, built.settings.ema) if built.settings.ema else None, count(1)

    def step(rate: float) -> Tensor:
        values = stepper(batch, rate)
        if average:
            average.update(next(steps))
        return values.numbers

    with deferred_checks(), closing(Stepper(built, Optimizer(model, built.settings))) as stepper:
        yield step


def autocast(precision: str) -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16")
