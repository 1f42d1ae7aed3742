"""Filling in what the settings leave to the dataset."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import median_low
from typing import Any

from surefoot._engine.overrides import override
from surefoot._tasks.points.settings import WITH_IMAGES, PointSettings
from surefoot.data._points.checking import PointReport
from surefoot.data._points.clouds import ATTRIBUTE_WIDTHS
from surefoot.data._points.dataset import PointDataset
from surefoot.data._report import first_few
from surefoot.errors import InputError

_ARCHITECTURE = ("stem_width", "widths", "depths", "decoder_widths", "view_widths", "backbone")
_RADIUS_VOXELS = 120  # 6 m, at 5 cm.
_MOST_POINTS_WHOLE = 150_000
_RANGE = 20.0
_BACKBONE_RATE_PRETRAINED, _BACKBONE_RATE = 0.1, 0.5
_LARGEST_CROP, _CROP_MULTIPLE = 384, 32
_EPOCHS_OF_CYLINDERS, _EPOCHS_OF_SCANS, _LEAST_SAMPLES = 60, 30, 8000


def fitted(asked: PointSettings, model: str, dataset: PointDataset, report: PointReport) -> PointSettings:
    radius = dataset.defaults.get("radius", "auto")
    whole = radius is None or (radius != "cylinder" and report.median_points <= _MOST_POINTS_WHOLE)
    usual: dict[str, Any] = {
        "radius": None if whole else round(_RADIUS_VOXELS * asked.voxel_size, 6),
        "max_range": dataset.defaults.get("max_range", _RANGE),
        "colour": "colour" in report.attributes and dataset.defaults.get("colour", True),
        "intensity": "intensity" in report.attributes,
        "backbone_lr_scale": _BACKBONE_RATE_PRETRAINED if asked.pretrained else _BACKBONE_RATE,
    }
    settings = replace(
        asked, **{name: value for name, value in usual.items() if getattr(asked, name) == "auto"}
    )
    if missing := [name for name in settings.attributes if name not in report.attributes]:
        hint = f"All of them have: {first_few(report.attributes) or 'nothing but x, y and z'}."
        raise InputError(
            f"not every cloud has {missing[0]}", source=dataset.root, argument=missing[0], hint=hint
        )
    if model == WITH_IMAGES:
        height, width = (_crop_side(side * asked.image_scale) for side in usual_image_size(dataset))
        settings = replace(settings, crop=asked.crop or (height, width))
    return settings


def inherited(asked: PointSettings, start: Mapping[str, Any]) -> PointSettings:
    """With the architecture and the inputs of the run whose header is `start`."""
    values = {name: start["options"].get(name) for name in _ARCHITECTURE}
    return override(asked, values | {name: start["settings"][name] for name in ATTRIBUTE_WIDTHS})


def with_length(settings: PointSettings, samples: int) -> PointSettings:
    if settings.epochs != "auto":
        return settings
    usual = _EPOCHS_OF_CYLINDERS if settings.radius else _EPOCHS_OF_SCANS
    return replace(settings, epochs=max(usual, math.ceil(_LEAST_SAMPLES / samples)))


def usual_image_size(dataset: PointDataset) -> tuple[int, int]:
    sizes = [photo.lens.size for scene in dataset.split("train") for photo in scene.photos if photo.lens.size]
    if not sizes:
        hint = "Add the images and their cameras, or train sparse_unet, which needs none."
        raise InputError("no training cloud has an image", source=dataset.root, hint=hint)
    return median_low(sizes)


def model_options(settings: PointSettings) -> dict[str, Any]:
    """A voxel's input is a 1, its height, and its attributes."""
    channels = 2 + sum(ATTRIBUTE_WIDTHS[name] for name in settings.attributes)
    return {
        "in_channels": channels,
        **{name: getattr(settings, name) for name in (*_ARCHITECTURE, "pretrained")},
    }


def _crop_side(side: float) -> int:
    return min(math.ceil(side / _CROP_MULTIPLE) * _CROP_MULTIPLE, _LARGEST_CROP)
