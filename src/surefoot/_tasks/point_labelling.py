"""From a cloud to the label of each point: whole on the device, or by the votes of pieces cut on the host."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._engine.graphs import bucket
from surefoot._engine.inference import prefetch
from surefoot._engine.loader import Batch
from surefoot._engine.transfers import upload
from surefoot._tasks.voxel_batches import Piece, collate, in_batches, make_piece
from surefoot._tasks.voxel_tensors import MOST_POINTS, Points, Voxelizer, padded_rows
from surefoot.data._points.dataset import Cloud, Scene
from surefoot.data._points.labels import UNLABELLED
from surefoot.data._points.voxels import Prepared, Views, Voxels
from surefoot.structures._sparse import padded_voxels

_MOST_THREADS_CUTTING = 8
_MOST_VOXELS_PADDED = 2**19  # With more, launching takes no time beside the kernels.
_FURTHEST_RETURN = 500  # In metres.

Wanted = bool | Literal["greatest"]  # Of the probabilities: none, all, or one column with the label's own.


class Loaded(NamedTuple):
    """`views` are None until the device has found them, and `points` are kept only to be written.

    `weights` say how much each point counts in the scores.
    """

    scene: Scene
    voxels: Any  # `Voxels`, or the `Points` that a GPU will make them from.
    views: Views | None = None
    points: np.ndarray | None = None
    weights: np.ndarray | None = None


class Labelled(NamedTuple):
    """Points that are not finite have no label, and probabilities of 0.

    `prepared` is None if the voxels never left the device.
    """

    point_labels: np.ndarray
    point_probabilities: np.ndarray | None
    prepared: Any

    @property
    def is_seen(self) -> bool:
        return self.prepared is not None and len(self.prepared.views.images) > 0

    @property
    def voxel_labels(self) -> np.ndarray:
        labels = np.empty(len(self.prepared.voxels) + 1, np.int16)
        labels[self.prepared.voxels.of_points] = self.point_labels
        return labels[:-1]


class Labeller:
    """Of a `PointSegmentation`. It may be called from any thread."""

    def __init__(self, task: Any) -> None:
        self._task = weakref.proxy(task)  # A cycle would hold its GPU memory until the next collection.
        self._device, self._size = task.device, task.settings.voxel_size
        self._voxelizer = Voxelizer(self._size, task.features, task.device)
        self.sorts_on_device = task.device.type == "cuda"

    def load(self, scene: Scene, cloud: Cloud) -> Voxels | Points:
        if not (self.sorts_on_device and 0 < len(cloud.points) <= MOST_POINTS):
            return self._task.preparation.voxels(scene, cloud)
        values = partial(self._task.preparation.values, scene, cloud.properties)
        arrays = [cloud.points, values()] if cloud.table is None else [cloud.table]
        return Points([padded_rows(one, self._device, np.nan) for one in arrays], len(cloud.points))

    def start(self, loaded: Loaded, probabilities: Wanted) -> Callable[[], Labelled]:
        """Returns what does the rest. A cloud that goes whole is on its way through the GPU by then."""
        task, scene, voxels, device = self._task, loaded.scene, loaded.voxels, self._device
        if isinstance(points := voxels, Points):
            made = task.graphs(self._voxelizer.sort, *points.parts, to_host=False)
            count, prepared = made.counted(self._size, scene.source), None
            if not self._goes_whole(count) or (loaded.points is not None and task.settings.pictures):
                voxels = made.on_host(self._size, points.length, count)
                prepared = Prepared(scene, voxels, task.preparation.views(scene, voxels, device))
            inputs = made.means[: bucket(count)], made.real, made.of_points[: points.length]
            origin = made.facts[2:]
        else:
            count, origin = len(voxels), np.array(voxels.origin)
            prepared = Prepared(scene, voxels, loaded.views or task.preparation.views(scene, voxels, device))
            if self._goes_whole(count):
                means = padded_rows(np.hstack([voxels.points, voxels.attributes]), device)
                inputs = means, np.array([count], np.int32), upload(voxels.of_points, device)
        if self._goes_whole(count):
            *given, of_points = inputs
            if task.features.coordinates:
                self._warn_if_far(scene, origin.tolist())
                given.append(origin)
            found = task.graphs(self._of_means, *given, to_host=False, probabilities=probabilities)
            pending = task.graphs.submit(_for_points, of_points, *found, capture=False)
            return lambda: self._finish(scene, prepared, *pending.result())
        return lambda: self._by_votes(prepared, probabilities)

    def _pads(self, voxels: int) -> bool:
        return self._task.pads_batches and self._task.graphs.is_on and 0 < voxels <= _MOST_VOXELS_PADDED

    def _goes_whole(self, voxels: int) -> bool:
        return not self._task.settings.radius and self._task.settings.votes == 1 and self._pads(voxels)

    def _finish(self, scene: Scene, prepared: Any, usual: Tensor, labels: Tensor, *soft: Tensor) -> Labelled:
        self._warn_if_unusual(scene, usual.numpy())
        return Labelled(labels.numpy(), soft[0].numpy() if soft else None, prepared)

    def _of_means(self, *given: Tensor, probabilities: Wanted) -> list[Tensor]:
        """The attributes' means, labels and perhaps probabilities. A last row is for points in no voxel."""
        voxels, merged, usual = self._voxelizer.piece(*given)
        votes = self._task.network(voxels).float().softmax(1)
        labels = F.pad(votes.argmax(1).short()[merged], (0, 1), value=UNLABELLED)
        soft = [F.pad(_soft(votes, probabilities)[merged], (0, 0, 0, 1))] if probabilities else []
        return [usual, labels, *soft]

    def _by_votes(self, prepared: Any, probabilities: Wanted) -> Labelled:
        voxels, settings = prepared.voxels, self._task.settings
        votes = torch.zeros(0, len(self._task.classes), device=self._device)
        if len(voxels):
            centres = voxels.grid(settings.radius * settings.grid) if settings.radius else np.zeros((1, 2))
            votes = self.votes(prepared, centres, settings.radius)
        labels = np.append(votes.argmax(1).short().cpu().numpy(), np.int16(UNLABELLED))[voxels.of_points]
        if not probabilities:
            return Labelled(labels, None, prepared)
        soft = F.pad(_soft(votes, probabilities), (0, 0, 0, 1)).cpu().numpy()
        return Labelled(labels, soft[voxels.of_points], prepared)

    def votes(self, prepared: Prepared, centres: np.ndarray, radius: float | None) -> Tensor:
        """`(voxels, classes)`: the sum of the probabilities that these cylinders give each voxel.

        Votes after the first see the scene augmented.
        """
        task, voxels, device = self._task, prepared.voxels, self._device
        self._warn_if_unusual(prepared.scene, task.features.scaled(voxels.attributes).mean(0))
        if task.features.coordinates:
            self._warn_if_far(prepared.scene, voxels.origin.tolist())

        def cut(number: int) -> tuple[np.ndarray, Piece]:
            vote, place = divmod(number, len(centres))
            rows = voxels.cylinder(centres[place], radius) if radius else np.arange(len(voxels))
            how, rng = task.augmentation if vote else None, np.random.default_rng(number)
            return rows, make_piece(prepared, rows, task.cropping, how, rng, task.features)

        threads = min(task.world.cores, _MOST_THREADS_CUTTING)
        votes = torch.zeros(len(voxels), len(task.classes), device=device)
        for group in in_batches(prefetch(cut, range(task.settings.votes * len(centres)), threads)):
            pieces = [piece for _, piece in group]
            parts = self._probabilities(collate(pieces)).split([len(one.cells) for one in pieces])
            # A piece at a time, since rows that repeat within a call would be added in any order.
            for (rows, piece), own in zip(group, parts, strict=True):
                votes[upload(rows, device)] += own[upload(piece.merged, device)]
        return votes

    def _probabilities(self, batch: Batch) -> Tensor:
        task, count, device = self._task, len(batch["coords"]), self._device
        if self._pads(count):
            inputs = (padded_rows(batch[name].numpy(), device) for name in ("features", "coords"))
            return task.graphs(self._of_padded, *inputs, np.array([count], np.int32), to_host=False)[:count]
        on_device = {name: upload(value, device) for name, value in batch.items()}
        return task.logits(task.network, on_device).detach().softmax(1)

    def _of_padded(self, features: Tensor, coords: Tensor, real: Tensor) -> Tensor:
        return self._task.network(padded_voxels(features, coords, real)).float().softmax(1)

    def _warn_if_far(self, scene: Scene, corner: list[float]) -> None:
        if (distance := math.hypot(*corner)) > _FURTHEST_RETURN:
            problem = f"{scene.name} reaches {distance:,.0f} m from its origin"
            hint = "The model takes coordinates: give scans in their sensor's frame, or expect poor labels."
            self._task.warn_once("coordinates", f"{problem}. {hint}")

    def _warn_if_unusual(self, scene: Scene, means: np.ndarray) -> None:
        for name in self._task.features.unlike_training(means):
            problem = f"the {name} of {scene.name} is far from that of the training clouds"
            hint = "It may be on another scale, or another column: expect worse labels."
            self._task.warn_once(name, f"{problem}. {hint}")


def _soft(votes: Tensor, wanted: Wanted) -> Tensor:
    soft = F.normalize(votes, p=1)
    return soft.amax(1, keepdim=True) if wanted == "greatest" else soft


def _for_points(of_points: Tensor, usual: Tensor, *of_voxels: Tensor) -> list[Tensor]:
    return [usual, *(one[of_points] for one in of_voxels)]
