"""Segmentation's loss, for a batch whose dataset is not there."""

from collections.abc import Mapping
from typing import Any

from surefoot._engine.world import World
from surefoot._tasks.segmentation.objective import SegmentationObjective, choose_class_weights
from surefoot._tasks.segmentation.settings import SegmentationSettings
from surefoot.models import Segmenter


def stored_objective(
    model: Segmenter, settings: SegmentationSettings, header: Mapping[str, Any], world: World
) -> SegmentationObjective:
    """Balanced class weights come out equal, since only the dataset knows how often each class occurs."""
    weights = choose_class_weights(settings, [1] * len(header["classes"]))
    return SegmentationObjective(model, settings, world, header["ignore_index"], weights)
