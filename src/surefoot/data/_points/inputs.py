"""Finding the clouds to predict on, and their cameras in the dataset that they lie in."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot._files import user_path
from surefoot.data._clouds import Given, by_path, dataset_around, listed_samples
from surefoot.data._io.clouds import CLOUD_SUFFIXES, require_cloud
from surefoot.data._io.folders import comparable, walk
from surefoot.data._points.clouds import Cloud, bounds_of, cloud_of, numbered_classes
from surefoot.data._points.dataset import PointDataset, Scene
from surefoot.data._points.photos import PhotoChoice, sized
from surefoot.data._registry import Format, formats, read_format
from surefoot.data._report import Finding, raise_for_errors
from surefoot.errors import InputError


class Input(NamedTuple):
    """`format` is that of the dataset that it is in, if any."""

    scene: Scene
    format: str | None


def find_inputs(
    paths: Iterable[Path], choice: PhotoChoice | None, *, skip: Sequence[Path], warn: Callable[[str], None]
) -> list[Input]:
    """Clouds, and those in folders. Folders in `skip` hold results, and are not searched."""
    read = cache(_read)
    named: dict[str, Input] = {}
    for path in paths:
        given, findings = Path(os.path.normpath(user_path(path).absolute())), list[Finding]()
        if not given.exists():
            raise InputError("does not exist", source=path, hint="Give point clouds, or folders of them.")
        root, format = dataset_around(given, formats("points")) or (given, None)
        scenes, name = [], None
        if format:
            dataset, scenes_at = read(format, root)
            if scenes := scenes_at.get(given, []):
                name = format.name
                scenes = dataset.with_photos(scenes, choice.cameras, findings) if choice else scenes
        raise_for_errors(findings, given)
        for finding in findings:
            warn(str(finding))
        for scene in scenes or _loose_scenes(given, skip):
            other = named.setdefault(comparable(scene.name), Input(scene, name)).scene.source
            if other != scene.source and not (
                other.exists() and scene.source.exists() and other.samefile(scene.source)
            ):
                hint = "Rename one, give a folder that holds them in different subfolders, or use two --out."
                raise InputError(f"its result would replace that of {other}", source=scene.source, hint=hint)
    return list(named.values())


def read_input(scene: Scene, choice: PhotoChoice | None) -> tuple[Scene, Cloud]:
    """Its cloud, and itself with just the photos that are chosen. Raises for a bad image."""
    cloud = scene.cloud()
    if choice:
        bounds = bounds_of(cloud.points[np.isfinite(cloud.points).all(1)])
        scene = replace(scene, photos=list(map(sized, choice.of(scene.photos, scene.frame, bounds))))
    return scene, cloud


def _read(format: Format, root: Path) -> tuple[PointDataset, dict[Path, list[Scene]]]:
    """The dataset, and all its scenes `by_path`."""
    dataset = read_format(format, root)
    if isinstance(dataset, PointDataset):
        listed = dict.fromkeys(chain(*dataset.splits.values(), dataset.unlabelled))
        return dataset, by_path(sorted(listed, key=lambda scene: scene.name), root)
    scenes = [
        Scene(name, source, read=partial(_read_cloud, given), given=given)
        for name, source, given in listed_samples(dataset, root)
    ]
    return PointDataset({}, numbered_classes(dataset.classes)), by_path(scenes, root)


def _read_cloud(given: Given) -> Cloud:
    with given.open() as sample:
        return cloud_of(sample._points)


def _loose_scenes(given: Path, skip: Sequence[Path]) -> list[Scene]:
    if not given.is_dir():
        require_cloud(given)
        return [Scene(given.stem, given)]
    skipped = [folder.resolve() for folder in skip]
    found = walk(given, CLOUD_SUFFIXES, recursive=True)
    if not (clouds := [path for path in found if not any(map(path.resolve().is_relative_to, skipped))]):
        raise InputError(f"holds no point cloud ({', '.join(CLOUD_SUFFIXES)})", source=given)
    return [Scene(path.relative_to(given).with_suffix("").as_posix(), path) for path in clouds]
