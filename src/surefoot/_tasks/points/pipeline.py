"""How a run's settings turn scenes into input, which training, scoring and predicting must agree on."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from surefoot._tasks.points.samples import Augmentation
from surefoot._tasks.points.settings import PointSettings
from surefoot.data._points.clouds import LabelTable
from surefoot.data._points.crops import Cropping, crops_in
from surefoot.data._points.store import Preparation


class Pipeline(NamedTuple):
    preparation: Preparation
    cropping: Cropping | None
    augmentation: Augmentation


def pipeline_of(
    settings: PointSettings, table: LabelTable | None, image_size: Sequence[int] | None
) -> Pipeline:
    """`settings` have been fitted. `image_size` is the usual one in training, if images are used."""
    cropping = None
    if image_size and settings.crop:
        frame = [side * settings.image_scale for side in image_size]
        most = crops_in(settings.image_budget, frame, settings.crop)
        folder = None if settings.decoded_cache == "auto" else settings.cache("images")
        cropping = Cropping(settings.crop, settings.image_scale, most, folder and folder / "images")
    return Pipeline(
        Preparation(settings.voxel_size, settings.attributes, cast(float, settings.max_range), table),
        cropping,
        Augmentation(settings.rotate, settings.scale, settings.flip, settings.colour_jitter),
    )
