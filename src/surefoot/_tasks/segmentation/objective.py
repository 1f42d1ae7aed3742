"""The loss of a segmenter's heads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from surefoot._engine.task import Batch
from surefoot._engine.world import World
from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.segmentation.settings import SegmentationSettings
from surefoot.errors import InputError
from surefoot.models import Segmenter
from surefoot.ops import resize_cross_entropy_with_stats


class SegmentationObjective:
    fixed_shapes = True

    def __init__(
        self,
        model: Segmenter,
        settings: SegmentationSettings,
        world: World,
        ignore_index: int,
        class_weights: Sequence[float] | None,
    ) -> None:
        self._settings, self._world, self._ignore_index = settings, world, ignore_index
        self._align_corners = model.align_corners
        self._normalize = Normalizer(world.device, *settings.normalisation)
        self._head_weights = torch.tensor([1.0, *model.auxiliary_weights], device=world.device)
        self._class_weights = (
            None if class_weights is None else torch.tensor(class_weights, device=world.device)
        )

    def loss(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output = network(self._normalize(batch["images"]))
        heads = [
            resize_cross_entropy_with_stats(
                logits,
                batch["labels"],
                ignore_index=self._ignore_index,
                weight=self._class_weights,
                align_corners=self._align_corners,
                ohem_threshold=self._settings.ohem_threshold,
                ohem_min_kept=self._settings.ohem_min_kept,
            )
            for logits in (output.logits, *output.auxiliary)
        ]
        scales = self._head_weights
        if self._world.size > 1:
            # DDP averages the ranks equally, but they hold different numbers of labelled pixels.
            own = torch.stack([head.weight for head in heads])
            scales = scales * own * self._world.size / self._world.sum(own.clone()).clamp(min=1e-30)
        loss = (torch.stack([head.loss for head in heads]) * scales).sum()
        return {"loss": loss, "pixel_accuracy": 100 * heads[0].accuracy}


def choose_class_weights(settings: SegmentationSettings, pixels: Sequence[int]) -> list[float] | None:
    """`pixels` counts each class in the training masks."""
    if settings.class_weights == "balanced":
        # ENet's weighting: rare classes count more, but within a bound.
        shares = np.array(pixels) / sum(pixels)
        return (1 / np.log(1.1 + shares)).tolist()
    if settings.class_weights is None:
        return None
    if len(settings.class_weights) != len(pixels):
        raise InputError(
            f"class_weights has {len(settings.class_weights)} values for {len(pixels)} classes",
            argument="class_weights",
            hint="Give one for each class in the order of `surefoot check`, or class_weights=balanced.",
        )
    return [float(weight) for weight in settings.class_weights]
