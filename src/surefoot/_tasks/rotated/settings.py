"""Rotated detection's settings, and their defaults for each model and dataset."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from surefoot._engine.settings import TrainSettings, check_rising

STRIDE = 32
_LARGEST_DEFAULT_CROP = 1024
_LONGEST_OBJECT = 512  # That of the largest default anchors, and half of a tile.
_EPOCHS_PRETRAINED, _EPOCHS_FROM_SCRATCH = 24, 72
_LEAST_CROPS_PRETRAINED, _LEAST_CROPS_FROM_SCRATCH = 6000, 18000


@dataclass(frozen=True)
class InferenceSettings:
    """What `eval` and `predict` may change."""

    precision: Literal["auto", "bf16", "float32"] = "auto"
    resize: Literal["auto"] | float = field(default="auto", metadata={"min": 0.01, "max": 8})
    tile: int | None = field(default=1024, metadata={"min": 64})
    overlap: float = field(default=0.25, metadata={"min": 0.05, "max": 0.75})
    proposals: int = field(default=2000, metadata={"min": 1})
    min_score: float = field(default=0.05, metadata={"min": 0, "max": 1})
    nms_iou: float = field(default=0.1, metadata={"min": 0, "max": 1})
    min_drawn_score: float = field(default=0.3, metadata={"min": 0, "max": 1})

    @property
    def factor(self) -> float:
        """By how much the network sees images enlarged."""
        return 1.0 if self.resize == "auto" else self.resize


@dataclass(frozen=True)
class RotatedSettings(InferenceSettings, TrainSettings):
    """docs/rotated.md says what each means."""

    epochs: Literal["auto"] | float = field(default="auto", metadata={"above": 0})  # type: ignore[assignment]

    backbone: str | None = None
    pretrained: str | None = None
    pretrained_lr_scale: float = field(default=0.25, metadata={"min": 0})
    freeze: bool | None = None
    width: int = field(default=256, metadata={"min": 1})
    head_width: int = field(default=1024, metadata={"min": 1})
    anchor_size: int = field(default=32, metadata={"min": 1})
    samples: int = field(default=512, metadata={"min": 4})

    crop: tuple[int, int] | None = field(default=None, metadata={"min": STRIDE})
    scale: tuple[float, float] = field(default=(0.8, 1.25), metadata={"above": 0})
    flip: bool = True
    turn: bool = True
    rotate: float = field(default=0.5, metadata={"min": 0, "max": 1})
    jitter: float = field(default=0.2, metadata={"min": 0, "max": 1})

    def __post_init__(self) -> None:
        check_rising("scale", self.scale)

    def for_images(self, median_size: tuple[int, int], long_objects: float) -> "RotatedSettings":
        """Fill in the sizes that were left to the dataset. Few objects are longer than `long_objects`."""
        fitting = max(0.01, round(_LONGEST_OBJECT / max(long_objects, _LONGEST_OBJECT), 2))
        resize = fitting if self.resize == "auto" else self.resize
        height, width = (min(whole_strides(side * resize), _LARGEST_DEFAULT_CROP) for side in median_size)
        return replace(self, resize=resize, crop=self.crop or (height, width))

    def for_epoch_of(self, crops: int) -> "RotatedSettings":
        """Fill in the length. A detector needs thousands of crops, however few images they come from."""
        if self.epochs != "auto":
            return self
        if self.pretrained:
            return replace(self, epochs=max(_EPOCHS_PRETRAINED, math.ceil(_LEAST_CROPS_PRETRAINED / crops)))
        return replace(self, epochs=max(_EPOCHS_FROM_SCRATCH, math.ceil(_LEAST_CROPS_FROM_SCRATCH / crops)))


def whole_strides(side: float) -> int:
    return math.ceil(side / STRIDE) * STRIDE


_SHARED = RotatedSettings(batch_size=4, lr=4e-4, warmup=0.1, clip_norm=10)
RECIPES = {"oriented_rcnn": _SHARED, "rotated_faster_rcnn": _SHARED}
