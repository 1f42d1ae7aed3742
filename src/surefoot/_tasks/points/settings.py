"""Point segmentation's settings."""

from dataclasses import dataclass, field
from typing import Literal

from surefoot._engine.settings import Switch, TrainSettings, check_rising
from surefoot.data._points.clouds import ATTRIBUTE_WIDTHS
from surefoot.data._points.photos import PhotoChoice

WITH_IMAGES = "deepviewagg"


@dataclass(frozen=True)
class InferenceSettings:
    """What `eval` and `predict` may change. "auto" is filled in before a run's settings are stored."""

    precision: Literal["auto", "bf16", "float32"] = "auto"
    decoded_cache: str | None = "auto"
    radius: Literal["auto"] | float | None = field(default="auto", metadata={"above": 0})
    grid: float = field(default=1.0, metadata={"min": 0.1, "max": 1.4})
    votes: int = field(default=1, metadata={"min": 1, "max": 1000})
    pictures: bool = True

    cameras: tuple[int, ...] | None = field(default=None, metadata={"min": 0})
    frame_step: int = field(default=PhotoChoice.frame_step, metadata={"min": 1})
    frame_reach: int = field(default=PhotoChoice.frame_reach, metadata={"min": 0})
    max_range: Literal["auto"] | float = field(default="auto", metadata={"above": 0})
    image_budget: float = field(default=4.0, metadata={"above": 0})

    def photo_choice(self, model: str) -> PhotoChoice | None:
        return PhotoChoice(self.cameras, self.frame_step, self.frame_reach) if model == WITH_IMAGES else None


@dataclass(frozen=True)
class PointSettings(InferenceSettings, TrainSettings):
    """docs/points.md says what each means."""

    epochs: Literal["auto"] | float = field(default="auto", metadata={"above": 0})  # type: ignore[assignment]
    voxel_size: float = field(default=0.05, metadata={"above": 0})
    intensity: Switch = "auto"
    colour: Switch = "auto"

    stem_width: int | None = field(default=None, metadata={"min": 1})
    widths: tuple[int, ...] | None = field(default=None, metadata={"min": 1})
    depths: tuple[int, ...] | None = field(default=None, metadata={"min": 1})
    decoder_widths: tuple[int, ...] | None = field(default=None, metadata={"min": 1})
    view_widths: tuple[int, ...] | None = field(default=None, metadata={"min": 4})
    backbone: str | None = None
    pretrained: str | None = None
    backbone_lr_scale: Literal["auto"] | float = field(default="auto", metadata={"min": 0})

    crop: tuple[int, int] | None = field(default=None, metadata={"min": 32, "max": 8192})
    image_scale: float = field(default=1.0, metadata={"above": 0, "max": 1})

    rotate: float = field(default=3.1416, metadata={"min": 0, "max": 3.1416})
    scale: tuple[float, float] = field(default=(0.8, 1.2), metadata={"min": 0.5, "max": 1.5})
    flip: bool = True
    colour_jitter: float = field(default=0.2, metadata={"min": 0, "max": 1})

    def __post_init__(self) -> None:
        check_rising("scale", self.scale)

    @property
    def attributes(self) -> tuple[str, ...]:
        return tuple(name for name in ATTRIBUTE_WIDTHS if getattr(self, name) is True)


_SHARED = PointSettings(batch_size=4, lr=2e-3, weight_decay=0.01, clip_norm=10)
RECIPES = {"sparse_unet": _SHARED, WITH_IMAGES: _SHARED}
