"""From a scene's files to its voxels, and to the pixels that see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from surefoot.data._io.images import read_image
from surefoot.data.points.clouds import Cloud, stored_labels
from surefoot.data.points.labels import UNLABELLED, LabelTable
from surefoot.data.points.scenes import Lens, Photo, Scene
from surefoot.data.points.voxels import Views, Voxels, voxelize
from surefoot.errors import InputError
from surefoot.structures import Camera, map_views

_IMAGES_COMPARED = 5


class Prepared(NamedTuple):
    """The images of `views` count the scene's photos."""

    scene: Scene
    voxels: Voxels
    views: Views


@dataclass(frozen=True)
class Preparation:
    """All that, besides a scene, decides its voxels and views. Without a `table`, labels are not read."""

    voxel_size: float
    attributes: tuple[str, ...]
    max_range: float
    table: LabelTable | None

    def voxels(self, scene: Scene, cloud: Cloud) -> Voxels:
        found = cloud.attributes() if self.attributes else {}
        if missing := [name for name in self.attributes if name not in found]:
            hint = f"Add it to the cloud, or train with {missing[0]}=false."
            raise InputError(f"has no {missing[0]}, which the model takes", source=scene.cloud, hint=hint)
        attributes = np.hstack([cloud.points[:, :0], *(found[name] for name in self.attributes)])
        labels, classes = np.full(len(cloud.points), UNLABELLED, np.int16), 0
        if self.table:
            labels = self.table.labels(stored_labels(scene, cloud), scene.files[-1])
            classes = len(self.table.classes)
        return voxelize(cloud.points, attributes, labels, self.voxel_size, classes, scene.cloud)

    def views(self, scene: Scene, voxels: Voxels, device: torch.device) -> Views:
        masks = {lens: _changing_pixels(paths) for lens, paths in compared(scene.photos).items()}
        cameras = [camera_of(photo, scene, voxels.origin, masks.get(photo.lens)) for photo in scene.photos]
        return self.seen_by(cameras, voxels, device)

    def seen_by(self, cameras: Sequence[Camera], voxels: Voxels, device: torch.device) -> Views:
        """The cameras count from the voxels' origin."""
        if not (cameras and len(voxels)):
            return Views.none(len(voxels))
        points = torch.tensor(voxels.points, device=device)
        found = map_views(points, cameras, voxel_size=self.voxel_size, max_range=self.max_range)
        return Views(
            found.indptr.to(torch.int32 if found.num_views < 2**31 else torch.int64).cpu().numpy(),
            found.image.int().cpu().numpy(),
            found.pixel.int().cpu().numpy(),
            found.features.clamp(max=torch.finfo(torch.float16).max).half().cpu().numpy(),
        )


def camera_of(photo: Photo, scene: Scene, origin: np.ndarray, mask: torch.Tensor | None = None) -> Camera:
    """In the frame of the scene's cloud, counted from `origin`."""
    pose = np.linalg.solve(scene.pose, photo.pose)
    pose[:3, 3] -= origin
    left, _, right = np.linalg.svd(pose[:3, :3])
    pose[:3, :3] = left @ right  # Rounding in a file leaves it not quite a rotation.
    return getattr(Camera, photo.lens.model)(
        *photo.lens.values, size=photo.lens.size, to_world=pose, mask=mask
    )


def compared(photos: Sequence[Photo]) -> dict[Lens, tuple[Path, ...]]:
    """For each wide lens with enough images, some that show which of its pixels are only its rim or mount."""
    by_lens: dict[Lens, list[Path]] = {}
    for photo in photos:
        if photo.lens.model != "pinhole":
            by_lens.setdefault(photo.lens, []).append(photo.path)
    return {
        lens: tuple(paths[index] for index in np.linspace(0, len(paths) - 1, _IMAGES_COMPARED).astype(int))
        for lens, paths in by_lens.items()
        if len(paths) >= _IMAGES_COMPARED
    }


def _changing_pixels(paths: Sequence[Path]) -> torch.Tensor:
    first, *others = map(read_image, paths)
    return torch.from_numpy(np.logical_or.reduce([(image != first).any(2) for image in others]))
