"""A scene that is given as arrays, not files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from surefoot._runtime.arguments import bad_argument
from surefoot._tasks.arrays import as_image, as_points
from surefoot.data.points.clouds import Cloud
from surefoot.data.points.scenes import Lens, Photo, Scene
from surefoot.structures import Camera

_NAME = "the cloud"
_COLUMNS = {"intensity": ("intensity",), "colour": ("red", "green", "blue")}


def scene_in_memory(
    sample: object, views: Sequence[tuple[Camera, object]], attributes: Sequence[str]
) -> tuple[Scene, Cloud]:
    """The cloud's columns are x, y, z and then the `attributes` that the model takes."""
    names = [*"xyz", *(column for attribute in attributes for column in _COLUMNS[attribute])]
    rows = as_points(sample, (len(names),), ", ".join(names))
    points = rows[:, :3].astype(np.result_type(rows, np.float32))
    photos = [_photo(f"views[{place}]", view) for place, view in enumerate(views)]
    return Scene(_NAME, Path(_NAME), photos=photos), Cloud(points, dict(zip(names, rows.T, strict=True)))


def counted_from(origin: np.ndarray, camera: Camera) -> Camera:
    pose = camera.to_world.clone()
    pose[:3, 3] -= torch.from_numpy(origin)
    return replace(camera, to_world=pose)


def _photo(name: str, view: tuple[Camera, object]) -> Photo:
    if not (isinstance(view, Sequence) and len(view) == 2 and isinstance(view[0], Camera)):
        raise bad_argument(
            "predict", name, type(view).__name__, "a pair of a structures.Camera and its image"
        )
    camera, image = view[0], as_image(view[1], f"the image of {name}")
    if image.shape[:2] != camera.size:
        allowed = f"of its camera's size, {camera.size}"
        raise bad_argument("predict", f"the image of {name}", f"of size {image.shape[:2]}", allowed)
    lens = Lens(camera.lens, camera.intrinsics, camera.size)
    return Photo(Path(name), lens, camera.to_world.numpy(), pixels=image)
