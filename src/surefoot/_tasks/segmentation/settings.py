"""Segmentation's settings, and their defaults for each model and dataset."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from surefoot._engine.settings import TrainSettings, check_rising
from surefoot._tasks.pixels import IMAGENET_MEAN, IMAGENET_STD
from surefoot.models import list_models

_LARGEST_DEFAULT_CROP = 512
_STRIDE = 32
LONGEST_IN_SHORT_SIDES = 4


@dataclass(frozen=True)
class InferenceSettings:
    """What `eval` and `predict` may change."""

    precision: Literal["auto", "bf16", "float32"] = "auto"
    short_side: Literal["auto"] | int | None = field(default="auto", metadata={"min": 1})
    size_multiple: Literal["auto"] | int = field(default="auto", metadata={"min": 1})
    inference: Literal["whole", "sliding"] = "whole"
    window: tuple[int, int] | None = field(default=None, metadata={"min": 1})
    overlap: float = field(default=1 / 3, metadata={"min": 0, "max": 0.9})

    def resize_factor(self, height: int, width: int) -> float:
        """What brings the short side to `short_side`, keeping the long one within four times that."""
        if not isinstance(self.short_side, int):
            return 1.0
        long_side = LONGEST_IN_SHORT_SIDES * self.short_side
        return min(self.short_side / min(height, width), long_side / max(height, width))

    @property
    def size_unit(self) -> int:
        """What the sides of the network's input are multiples of."""
        return self.size_multiple if self.inference == "whole" and isinstance(self.size_multiple, int) else 1

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """The size at which the network sees an image."""
        factor, unit = self.resize_factor(height, width), self.size_unit
        tall, wide = (math.ceil(max(1, round(side * factor)) / unit) * unit for side in (height, width))
        return tall, wide


@dataclass(frozen=True)
class SegmentationSettings(InferenceSettings, TrainSettings):
    """docs/training.md says what each means."""

    backbone: str | None = None
    pretrained: str | None = None
    pretrained_lr_scale: float = field(default=0.1, metadata={"min": 0})
    auxiliary: bool = True
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = field(default=None, metadata={"above": 0})

    crop: tuple[int, int] | None = field(default=None, metadata={"min": 1})
    scale: tuple[float, float] = field(default=(0.75, 1.75), metadata={"above": 0})
    flip: bool = True
    jitter: float = field(default=0.3, metadata={"min": 0, "max": 1})
    max_class_share: float = field(default=1.0, metadata={"above": 0, "max": 1})

    class_weights: Literal["balanced"] | tuple[float, ...] | None = field(default=None, metadata={"min": 0})
    ohem_threshold: float | None = field(default=None, metadata={"above": 0, "max": 1})
    ohem_min_kept: int = field(default=0, metadata={"min": 0})

    def __post_init__(self) -> None:
        check_rising("scale", self.scale)

    @property
    def normalisation(self) -> tuple[Sequence[float], Sequence[float]]:
        return self.mean or IMAGENET_MEAN, self.std or IMAGENET_STD

    def for_dataset(self, defaults: dict, median_size: tuple[int, int]) -> "SegmentationSettings":
        """Fill in what was left to the dataset."""
        short_side = defaults.get("short_side") if self.short_side == "auto" else self.short_side
        factor = replace(self, short_side=short_side).resize_factor(*median_size)
        height, width = (min(round(side * factor), _LARGEST_DEFAULT_CROP) for side in median_size)
        crop = self.crop or defaults.get("crop") or (_whole_strides(height), _whole_strides(width))
        # A network learns how its coarse and fine maps line up in the crop, and other sizes shift them.
        aligned = _STRIDE if crop[0] % _STRIDE == crop[1] % _STRIDE == 0 else 1
        multiple = aligned if self.size_multiple == "auto" else self.size_multiple
        return replace(
            self, short_side=short_side, crop=crop, window=self.window or crop, size_multiple=multiple
        )


def _whole_strides(side: int) -> int:
    return max(side // _STRIDE, 1) * _STRIDE


_SHARED = SegmentationSettings(warmup=0.1, weight_decay=0.1, class_weights="balanced", ohem_threshold=0.7)
_OWN_RECIPES = {
    "fast_scnn": replace(_SHARED, epochs=250, lr=4e-3),
    "bisenetv2": replace(_SHARED, epochs=120, lr=3e-3),
    "icnet": replace(_SHARED, epochs=150, lr=2e-3),
    "lraspp": replace(_SHARED, epochs=80, lr=4e-3),
    "pspnet": replace(_SHARED, epochs=60, lr=1e-3),
}
_ADDED_RECIPE = replace(_SHARED, epochs=100, lr=2e-3)


class _Recipes(Mapping[str, SegmentationSettings]):
    """Includes the models that `add_segmenter` adds later."""

    def __getitem__(self, name: str) -> SegmentationSettings:
        if name not in list_models("segmentation"):
            raise KeyError(name)
        return _OWN_RECIPES.get(name, _ADDED_RECIPE)

    def __iter__(self) -> Iterator[str]:
        return iter(list_models("segmentation"))

    def __len__(self) -> int:
        return len(list_models("segmentation"))


RECIPES = _Recipes()
