"""The loss of a LiDAR detector."""

from torch import Tensor, nn

from surefoot._engine.task import Batch


class LidarObjective:
    fixed_shapes = True

    def loss(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return network(batch["points"], batch["boxes"], batch["labels"])
