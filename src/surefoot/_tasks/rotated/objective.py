"""The loss of a rotated detector."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._engine.task import Batch
from surefoot._engine.world import World
from surefoot._tasks.pixels import Normalizer


class RotatedObjective:
    fixed_shapes = True

    def __init__(self, device: torch.device) -> None:
        self._normalize = Normalizer(device)

    def loss(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return network(self._normalize(batch["images"]), batch["boxes"], batch["labels"])


def stored_objective(
    _model: nn.Module, _settings: object, _header: Mapping[str, Any], world: World
) -> RotatedObjective:
    return RotatedObjective(world.device)
