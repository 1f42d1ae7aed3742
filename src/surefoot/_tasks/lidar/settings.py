"""LiDAR detection's settings."""

import math
from dataclasses import dataclass, field
from typing import Literal

from surefoot._engine.settings import Switch, TrainSettings, check_rising
from surefoot.errors import InputError

Range = tuple[float, float, float, float, float, float]


@dataclass(frozen=True)
class InferenceSettings:
    """What `eval` and `predict` may change."""

    precision: Literal["auto", "bf16", "float32"] = "auto"
    min_score: float = field(default=0.1, metadata={"min": 0, "max": 1})
    nms_iou: float = field(default=0.01, metadata={"min": 0, "max": 1})
    candidates: int = field(default=2000, metadata={"min": 1})
    max_detections: int = field(default=300, metadata={"min": 1})
    metric: Literal["auto", "kitti", "iou"] = "auto"
    pictures: bool = True
    min_drawn_score: float = field(default=0.3, metadata={"min": 0, "max": 1})


@dataclass(frozen=True)
class LidarSettings(InferenceSettings, TrainSettings):
    """docs/lidar.md says what each means. None leaves one to the dataset."""

    epochs: Literal["auto"] | float = field(default="auto", metadata={"above": 0})  # type: ignore[assignment]
    classes: tuple[str, ...] | None = None
    train_split: Literal["train", "trainval"] = "train"

    pretrained: str | None = None
    point_range: Range | None = None
    pillar_size: float | None = field(default=None, metadata={"above": 0})
    fit_anchors: Switch = "auto"
    max_points: int = field(default=32, metadata={"min": 1})
    max_pillars: int | None = field(default=None, metadata={"min": 1})
    width: int = field(default=64, metadata={"min": 1})
    depths: tuple[int, int, int] = field(default=(3, 5, 5), metadata={"min": 0})

    paste: tuple[int, ...] = field(default=(15,), metadata={"min": 0, "max": 1000})
    flip: bool = True
    rotate: float = field(default=round(math.pi / 4, 4), metadata={"min": 0, "max": 3.1416})
    scale: tuple[float, float] = field(default=(0.95, 1.05), metadata={"above": 0})

    def __post_init__(self) -> None:
        check_rising("scale", self.scale)
        if (bounds := self.point_range) and not all(bounds[axis] < bounds[axis + 3] for axis in range(3)):
            hint = "Give the least x, y and z, then the greatest: [0,-39.68,-3,69.12,39.68,1]."
            raise InputError(f"point_range is {bounds}, which is empty", argument="point_range", hint=hint)


RECIPES = {"pointpillars": LidarSettings(batch_size=6, lr=3e-3, weight_decay=0.01, warmup=0.2, clip_norm=35)}
