"""Rotated detection as the commands see it."""

from functools import partial

from surefoot._data.rotated.synthetic import generate_harbours
from surefoot._tasks.kind import Demo, TaskKind
from surefoot._tasks.rotated.objective import stored_objective
from surefoot._tasks.rotated.predictor import RotatedPredictor
from surefoot._tasks.rotated.settings import RECIPES
from surefoot._tasks.rotated.training import NAME, RotatedTask

_SMALL_MODEL = {"backbone": "test_resnet", "width": 32, "head_width": 128, "proposals": 64, "samples": 64}
_DEMO = Demo(
    generate=partial(generate_harbours, train=240, val=24),
    model="oriented_rcnn",
    settings={**_SMALL_MODEL, "lr": 3e-3},
    steps={"cpu": 600, "cuda": 3000},
    inputs="val/images",
    pictures="overlays",
)
KIND = TaskKind(NAME, RECIPES, RotatedTask, RotatedPredictor, _DEMO, stored_objective)
