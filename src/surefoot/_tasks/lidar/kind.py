"""LiDAR detection as the commands see it."""

from functools import partial

from surefoot._engine.memory import MemoryAdvice
from surefoot._tasks.kind import Demo, TaskKind
from surefoot._tasks.lidar.objective import LidarObjective
from surefoot._tasks.lidar.predictor import LidarPredictor
from surefoot._tasks.lidar.results import BIRDS_EYE
from surefoot._tasks.lidar.settings import RECIPES
from surefoot._tasks.lidar.training import NAME, LidarTask
from surefoot.data._synthetic.lidar import POINT_RANGE, generate_streets

_SMALL_MODEL = {"point_range": POINT_RANGE, "pillar_size": 0.2, "width": 16, "depths": (2, 2, 1)}
_DEMO = Demo(
    generate=partial(generate_streets, train=48, val=32),
    model="pointpillars",
    settings={**_SMALL_MODEL, "fit_anchors": True, "batch_size": 2, "lr": 0.01, "paste": 6, "rotate": 0.2},
    steps={"cpu": 600, "cuda": 3000},
    inputs="training",
    pictures=BIRDS_EYE,
)
_MEMORY = MemoryAdvice(
    training="Lower --batch-size. A new run can also take a larger pillar_size= or a smaller point_range=.",
    inference="Lower candidates=, or use --device cpu: frames already go one at a time.",
)
KIND = TaskKind(NAME, RECIPES, LidarTask, LidarPredictor, _DEMO, lambda *_: LidarObjective(), _MEMORY)
