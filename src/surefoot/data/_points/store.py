"""Prepared scenes in the cache. One that is not there when it is needed is made again."""

from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from surefoot.data._io.cache import Cache
from surefoot.data._points.dataset import Scene
from surefoot.data._points.voxels import Preparation, Prepared, Views, Voxels, compared
from surefoot.errors import InputError

VERSION = 3  # Raise it whenever a scene would be prepared differently.
_FILES_KEPT_OPEN = 64
_FOR_SCORING = ("of_points", "point_labels")


def files_of(scene: Scene) -> list[Path]:
    """The images whose content decides its views."""
    return list(chain.from_iterable(compared(scene.photos).values()))


def _content(scene: Scene) -> tuple[str, str, str]:
    assert scene.facts, "only a checked scene is stored"
    return scene.facts.points_digest, scene.facts.columns_digest, scene.facts.labels_digest


@dataclass(frozen=True)
class Store:
    cache: Cache
    how: Preparation

    def entry(self, scene: Scene, *, is_scored: bool = True) -> "Entry":
        cameras = [photo.camera_digest or (photo.lens, photo.pose.tolist()) for photo in scene.photos]
        meaning = VERSION, self._how, is_scored, _content(scene), scene.pose.tolist(), cameras
        return Entry(scene, self.cache.path(files_of(scene), *meaning), self, is_scored)

    @cached_property
    def _how(self) -> str:
        return repr(self.how)


class Entry(NamedTuple):
    """Unless it `is_scored`, it keeps nothing for each point, which would be a quarter of its size."""

    scene: Scene
    path: Path
    store: Store
    is_scored: bool

    def is_ready(self) -> bool:
        return self.store.cache.read(self.path) is not None

    def open(self, *, to_score: bool = False) -> Prepared:
        try:
            arrays = _opened(self.store.cache, self.path)
        except FileNotFoundError:
            # On the CPU, since this may be a loader's worker.
            voxels = self.voxelize()
            views = self.store.how.views(self.scene, voxels, torch.device("cpu"))
            self.write(self.arrays(voxels, views))
            return Prepared(self.scene, voxels, views)
        if to_score and not self.is_scored:
            voxels = self.voxelize()
        else:
            voxels = Voxels(**{field.name: arrays[field.name] for field in fields(Voxels)})
        views = Views(*(arrays[f"view_{name}"] for name in Views._fields))
        return Prepared(self.scene, voxels, views if len(views.images) else Views.none(len(voxels)))

    def voxelize(self) -> Voxels:
        scene, cloud = self.scene, self.scene.cloud()
        cloud = cloud._replace(labels=(labels := scene.stored_labels(cloud)))
        # What is stored under the old content's name would be served to every copy of the dataset.
        again = self.store.entry(scene, is_scored=self.is_scored)
        if cloud.digests(labels) != _content(scene) or again.path != self.path:
            hint = "It, its labels or its images were rewritten. Run the command again."
            raise InputError("has changed since it was checked", source=scene.source, hint=hint)
        return self.store.how.voxels(scene, cloud)

    def arrays(self, voxels: Voxels, views: Views) -> dict[str, np.ndarray]:
        """What is stored of them."""
        arrays = vars(voxels) | {f"view_{name}": array for name, array in views._asdict().items()}
        unused = [*(() if self.is_scored else _FOR_SCORING), *(() if len(views.images) else ["view_starts"])]
        return arrays | {name: arrays[name][:0] for name in unused}

    def write(self, arrays: dict[str, np.ndarray]) -> bool:
        """False if there is no room."""
        return self.store.cache.write(self.path, arrays, durable=True)


@lru_cache(maxsize=_FILES_KEPT_OPEN)
def _opened(cache: Cache, path: Path) -> dict[str, np.ndarray]:
    if (arrays := cache.read(path)) is None:
        raise FileNotFoundError(path)  # Unlike None, this is not remembered.
    return arrays
