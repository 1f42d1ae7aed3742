"""Labelling a whole scene, by the votes of overlapping cylinders."""

import math
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
import torch
from torch import nn

from surefoot._engine.precision import autocast
from surefoot._engine.world import World
from surefoot._tasks.points.objective import PointObjective
from surefoot._tasks.points.samples import Augmentation, Sample, collate, make_sample
from surefoot._tasks.points.settings import InferenceSettings
from surefoot._tasks.prefetch import prefetch
from surefoot.data._points.clouds import UNLABELLED
from surefoot.data._points.crops import Cropping
from surefoot.data._points.store import Prepared

_VOXELS_A_BATCH, _PIXELS_A_BATCH = 300_000, 8_000_000
_MOST_THREADS = 8

_Piece = tuple[np.ndarray, Sample]


class Inference:
    """The model must be in evaluation mode. Votes after the first see the scene changed by `how`."""

    def __init__(
        self,
        model: nn.Module,
        settings: InferenceSettings,
        cropping: Cropping | None,
        how: Augmentation,
        world: World,
    ) -> None:
        self.settings, self.world = settings, world
        self._model, self._cropping, self._how = model, cropping, how
        self._objective, self._radius = PointObjective(world), cast(float | None, settings.radius)

    @torch.no_grad()
    def voxel_labels(self, prepared: Prepared) -> np.ndarray:
        voxels, device = prepared.voxels, self.world.device
        if not len(voxels):
            return np.empty(0, np.int16)
        centres = voxels.grid(self._radius * self.settings.grid) if self._radius else np.zeros((1, 2))

        def cut(number: int) -> _Piece:
            vote, place = divmod(number, len(centres))
            rows = voxels.cylinder(centres[place], self._radius) if self._radius else np.arange(len(voxels))
            how = self._how if vote else None
            return rows, make_sample(prepared, rows, self._cropping, how, np.random.default_rng(number))

        pieces = prefetch(
            cut, range(self.settings.votes * len(centres)), min(self.world.cores, _MOST_THREADS)
        )
        votes = torch.zeros(len(voxels), cast(int, self._model.num_classes), device=device)
        for group in _batches(pieces):
            batch = {name: value.to(device) for name, value in collate([one for _, one in group]).items()}
            with autocast(self.settings.precision, device):
                shares = self._objective.logits(self._model, batch).float().softmax(1)
            # A piece at a time, since rows that repeat within a call would be added in any order.
            for (rows, sample), own in zip(
                group, shares.split([len(one.cells) for _, one in group]), strict=True
            ):
                votes[torch.from_numpy(rows).to(device)] += own[torch.from_numpy(sample.merged).to(device)]
        return votes.argmax(1).short().cpu().numpy()


def point_labels(prepared: Prepared, voxel_labels: np.ndarray) -> np.ndarray:
    """The label of each point of the file. Those that are not finite have none."""
    return np.append(voxel_labels, np.int16(UNLABELLED))[prepared.voxels.of_points]


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    group: list[_Piece] = []
    load = np.zeros(2)
    for rows, sample in pieces:
        pixels = math.prod(sample.seen["images"].shape[:3]) if sample.seen else 0
        own = np.array([len(rows) / _VOXELS_A_BATCH, pixels / _PIXELS_A_BATCH])
        if group and (load + own).max() > 1:
            yield group
            group, load = [], np.zeros(2)
        group.append((rows, sample))
        load += own
    yield group
