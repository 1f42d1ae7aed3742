"""Segmentation as the commands see it."""

from functools import partial

from surefoot._engine.memory import MemoryAdvice
from surefoot._tasks.kind import Demo, TaskKind
from surefoot._tasks.segmentation.predictor import SegmentationPredictor
from surefoot._tasks.segmentation.replaying import stored_objective
from surefoot._tasks.segmentation.settings import RECIPES
from surefoot._tasks.segmentation.training import NAME, SegmentationTask
from surefoot.data._synthetic.segmentation import generate_streets

_DEMO = Demo(
    generate=partial(generate_streets, train=240, val=24),
    model="fast_scnn",
    settings={"batch_size": 8, "lr": 8e-3, "scale": (0.9, 1.4)},
    steps={"cpu": 500, "cuda": 2000},
    inputs="images/val",
    pictures="overlays",
)
_MEMORY = MemoryAdvice(
    training="Lower --batch-size or crop=.",
    inference="Set inference=sliding, with a smaller window= if need be, or lower short_side=.",
)
KIND = TaskKind(NAME, RECIPES, SegmentationTask, SegmentationPredictor, _DEMO, stored_objective, _MEMORY)
