"""Reading every cloud and every chosen image once, to know what is in them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._io.cache import Progress, Scan, Scanner
from surefoot.data._io.images import ImageFacts, verify_image
from surefoot.data._report import Finding
from surefoot.data.points.clouds import read_cloud, stored_labels
from surefoot.data.points.photos import PhotoChoice
from surefoot.data.points.scenes import Photo, Scene
from surefoot.errors import InputError

_MOST_VALUES = 2**14  # More than there can be classes, so a wrong one is always among them.


class Facts(NamedTuple):
    """`bounds` are of the finite points, if there are any, and `counts` of each stored label in `values`."""

    points: int
    finite: int
    bounds: list[float]
    attributes: list[str]
    values: list[int]
    counts: list[int]


def scan_clouds(root: Path, scenes: Sequence[Scene], progress: Progress | None) -> Scan[Scene, Facts]:
    scanner = Scanner("points-2", lambda scene: scene.files, _facts_or_errors, Facts)
    return scanner(root, scenes, progress=progress)


def choose_photos(
    root: Path,
    bounds: Mapping[Scene, Sequence[float]],
    choice: PhotoChoice,
    findings: list[Finding],
    progress: Progress | None,
) -> tuple[dict[Scene, Scene], bool]:
    """Each scene with just its chosen photos, sound and of known size, and whether none was read."""
    chosen = {scene: choice.of(scene, own) for scene, own in bounds.items()}
    photos = {photo.path: photo for own in chosen.values() for photo in own}
    scan = Scanner("points-images-2", lambda path: [path], _image_facts, ImageFacts)(
        root, photos, progress=progress
    )
    findings += scan.failures
    sizes = {}
    for path, facts in scan.facts.items():
        try:
            sizes[path] = _agreed_size(photos[path], facts)
        except InputError as error:
            findings.append(Finding.of(path, error))
    sound = partial(_sized, sizes=sizes)
    return {scene: replace(scene, photos=sound(own)) for scene, own in chosen.items()}, scan.cached


def with_chosen_photos(scene: Scene, points: np.ndarray, choice: PhotoChoice) -> Scene:
    """Like `choose_photos`, for one scene that has been read. Raises for a bad image."""
    photos = choice.of(scene, _bounds(points[np.isfinite(points).all(1)]))
    sizes = {photo.path: _agreed_size(photo, verify_image(photo.path)) for photo in photos}
    return replace(scene, photos=_sized(photos, sizes))


def _facts_or_errors(scene: Scene) -> Facts | list[Finding]:
    try:
        cloud = read_cloud(scene.cloud)
        values, counts = np.unique(stored_labels(scene, cloud), return_counts=True)
    except InputError as error:
        return [Finding.of(Path(error.source or scene.cloud), error)]
    finite = cloud.points[np.isfinite(cloud.points).all(1)]
    histogram = values[:_MOST_VALUES].tolist(), counts[:_MOST_VALUES].tolist()
    return Facts(len(cloud.points), len(finite), _bounds(finite), list(cloud.attributes()), *histogram)


def _bounds(points: np.ndarray) -> list[float]:
    return [float(end(column)) for end in (np.min, np.max) for column in points.T] if len(points) else []


def _image_facts(path: Path) -> ImageFacts | list[Finding]:
    try:
        return verify_image(path)
    except InputError as error:
        return [Finding.of(path, error)]


def _agreed_size(photo: Photo, facts: ImageFacts) -> tuple[int, int]:
    (height, width), lens = facts.size, photo.lens
    if lens.size and lens.size != (height, width):
        problem = f"is {width} x {height} pixels, but its calibration is for {lens.size[1]} x {lens.size[0]}"
    elif facts.orientation != 1:
        problem = "has an EXIF turn, so it is unclear which way up it was calibrated"
        hint = "Remove the tag if the calibration is of the stored pixels, or else save the image upright."
        raise InputError(problem, source=photo.path, hint=hint)
    elif lens.values and not (0 <= lens.values[2] <= width and 0 <= lens.values[3] <= height):
        centre = f"{lens.values[2]:g}, {lens.values[3]:g}"
        problem = f"is {width} x {height} pixels, but its calibration has the centre at {centre}"
    else:
        return height, width
    hint = "Use the images at the size that was calibrated. image_scale shrinks them for the network."
    raise InputError(problem, source=photo.path, hint=hint)


def _sized(photos: Sequence[Photo], sizes: Mapping[Path, tuple[int, int]]) -> list[Photo]:
    sound = (photo for photo in photos if photo.path in sizes)
    return [photo._replace(lens=photo.lens._replace(size=sizes[photo.path])) for photo in sound]
