"""The network's call on a batch, and its loss."""

import torch
from torch import Tensor, nn

from surefoot._engine.task import Batch
from surefoot._engine.world import World
from surefoot._tasks.pixels import Normalizer
from surefoot.data._points.clouds import UNLABELLED
from surefoot.structures import SparseTensor, ViewMapping


class PointObjective:
    fixed_shapes = False

    def __init__(self, world: World) -> None:
        self._world, self._normalize = world, Normalizer(world.device)

    def logits(self, network: nn.Module, batch: Batch) -> Tensor:
        voxels = SparseTensor(batch["features"], batch["coords"])
        if "images" not in batch:
            return network(voxels)
        images = self._normalize(batch["images"])
        mapping = ViewMapping(
            batch["view_starts"],
            batch["view_images"],
            batch["view_pixels"],
            batch["view_features"],
            len(images),
        )
        return network(voxels, images, mapping)

    def loss(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits, labels = self.logits(network, batch).float(), batch["labels"]
        total = nn.functional.cross_entropy(logits, labels, ignore_index=UNLABELLED, reduction="sum")
        # DDP averages the ranks equally, but they hold different numbers of labelled voxels, perhaps none.
        labelled = self._world.sum((labels != UNLABELLED).sum()).clamp(min=1) / self._world.size
        right = torch.eq(logits.argmax(1), labels).sum()
        return {"loss": total / labelled, "voxel_accuracy": 100 * right / labelled}
