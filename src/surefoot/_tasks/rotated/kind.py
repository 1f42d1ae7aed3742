"""Rotated detection as the commands see it."""

from functools import partial

from surefoot._engine.memory import MemoryAdvice
from surefoot._tasks.kind import Demo, TaskKind
from surefoot._tasks.rotated.objective import stored_objective
from surefoot._tasks.rotated.predictor import RotatedPredictor
from surefoot._tasks.rotated.settings import RECIPES
from surefoot._tasks.rotated.training import NAME, RotatedTask
from surefoot.data._synthetic.rotated import generate_harbours

_SMALL_MODEL = {"backbone": "test_resnet", "width": 32, "head_width": 128, "proposals": 200, "samples": 64}
_DEMO = Demo(
    generate=partial(generate_harbours, train=48, val=6, size=(256, 320)),
    model="oriented_rcnn",
    settings={**_SMALL_MODEL, "crop": (128, 128), "tile": 384, "lr": 3e-3},
    steps={"cpu": 600, "cuda": 2000},
    inputs="val/images",
    pictures="overlays",
)
_MEMORY = MemoryAdvice(
    training="Lower --batch-size or crop=.",
    inference="Lower tile=, resize= or proposals=.",
)
KIND = TaskKind(NAME, RECIPES, RotatedTask, RotatedPredictor, _DEMO, stored_objective, _MEMORY)
