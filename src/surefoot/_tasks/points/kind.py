"""Point segmentation as the commands see it."""

from functools import partial

from surefoot._engine.memory import MemoryAdvice
from surefoot._tasks.kind import Demo, TaskKind
from surefoot._tasks.points.objective import PointObjective
from surefoot._tasks.points.predictor import PointPredictor
from surefoot._tasks.points.results import PICTURES
from surefoot._tasks.points.settings import RECIPES, WITH_IMAGES
from surefoot._tasks.points.training import NAME, PointTask
from surefoot.data._synthetic.points import generate_yards

_SMALL_MODEL = {
    "stem_width": 16,
    "widths": (16, 32),
    "depths": (1, 1),
    "decoder_widths": (32, 16, 16),
    "backbone": "test_resnet",
    "view_widths": (8, 8, 8, 8, 8),
}
_DEMO = Demo(
    generate=partial(generate_yards, train=24, val=6),
    model=WITH_IMAGES,
    settings={**_SMALL_MODEL, "voxel_size": 0.2, "crop": (96, 96), "batch_size": 2, "lr": 0.01},
    steps={"cpu": 160, "cuda": 600},
    inputs="clouds/val",
    pictures=PICTURES,
)
_MEMORY = MemoryAdvice(
    training="Lower --batch-size or radius=, and with images image_budget= or image_scale=.",
    inference="Lower radius=, and with images image_budget=.",
)
KIND = TaskKind(
    NAME, RECIPES, PointTask, PointPredictor, _DEMO, lambda *given: PointObjective(given[-1]), _MEMORY
)
