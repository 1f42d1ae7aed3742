"""The trainer's parts, for tests that look between a dataset and a step."""

import torch

from surefoot._demo.plans import DEMOS
from surefoot._engine.building import ModuleSpec
from surefoot._engine.setup import Request, set_up
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks import jobs
from surefoot._tasks.inputs import IMAGENET_MEAN, IMAGENET_STD
from surefoot.models._spec import model_spec

CPU = torch.device("cpu")


def training_of(model, data, device=CPU, transform=None, **settings):
    spec = model_spec(model)
    request = Request(jobs.TASKS[spec.task], spec, data, None, jobs.check_settings(spec, settings), transform)
    return set_up(request, None, World(device), Terminal())


def task_around(module, task, classes, world=None, **settings):
    """With no dataset."""
    kind, names = jobs.TASKS[task], list(map(str, range(classes)))
    description = {
        "classes": names,
        "options": {},
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
        "palette": [],
        "ignore_index": 255,
        "image_size": None,
        "labels": {"values": [], "ignored": [], "colours": None},
    }
    spec, world = ModuleSpec.of(module, task), world or World(CPU)
    return kind(spec, module, kind.settings_type(**settings), description, world, Terminal())


def shorten_demo(patch, task, generate, **settings):
    demo = DEMOS[task]
    shorter = demo._replace(generate=generate, settings={**demo.settings, **settings})
    patch.setitem(DEMOS, task, shorter)
