"""Finding the clouds to predict on, and their cameras in the dataset that they lie in."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from surefoot._files import user_path
from surefoot.data._io.clouds.files import CLOUD_SUFFIXES
from surefoot.data._io.folders import comparable, walk
from surefoot.data._locate import UnknownLayoutError, locate
from surefoot.data._report import Finding, raise_for_errors
from surefoot.data.points.formats import LAYOUTS
from surefoot.data.points.photos import PhotoChoice
from surefoot.data.points.scenes import Scene
from surefoot.errors import InputError

_DEEPEST_CLOUD = 5  # KITTI-360's windows are this many folders down.


class Input(NamedTuple):
    """`format` is that of the dataset that it is in, if any."""

    scene: Scene
    format: str | None


def find_inputs(
    paths: Iterable[Path], choice: PhotoChoice | None, *, skip: Sequence[Path], warn: Callable[[str], None]
) -> list[Input]:
    """Clouds, and those in folders. Folders in `skip` hold results, and are not searched."""
    scenes_in = cache(_scenes_in)
    named: dict[str, Input] = {}
    for path in paths:
        given, findings = Path(os.path.normpath(user_path(path).absolute())), list[Finding]()
        if not given.exists():
            raise InputError("does not exist", source=path, hint="Give point clouds, or folders of them.")
        root, format = _dataset_of(given) or (None, None)
        scenes = [one for one in scenes_in(root, format) if one.cloud.is_relative_to(given)] if root else []
        if not scenes:
            scenes, format = _loose_scenes(given, skip), None
        elif choice and format:
            scenes = LAYOUTS[format].with_photos(root, scenes, choice.cameras, findings)
        raise_for_errors(findings, given)
        for finding in findings:
            warn(str(finding))
        for scene in scenes:
            other = named.setdefault(comparable(scene.name), Input(scene, format)).scene.cloud
            if not other.samefile(scene.cloud):
                hint = "Rename one, give a folder that holds them in different subfolders, or use two --out."
                raise InputError(f"its result would replace that of {other}", source=scene.cloud, hint=hint)
    return list(named.values())


def _dataset_of(given: Path) -> tuple[Path, str] | None:
    for folder in [given, *given.parents[:_DEEPEST_CLOUD]]:
        for format, layout in LAYOUTS.items():
            with suppress(InputError):  # A file, or a folder that cannot be listed.
                if layout.recognise(folder, named=False):
                    return folder, format
    if given.is_dir():
        with suppress(UnknownLayoutError):
            root, format, _ = locate(given, LAYOUTS)
            if root.is_relative_to(given.resolve()):
                return given / root.relative_to(given.resolve()), format
    return None


def _scenes_in(root: Path, format: str) -> list[Scene]:
    listing = LAYOUTS[format].read(root)
    scenes = dict.fromkeys(chain(*listing.splits.values(), listing.unlabelled))
    return sorted(scenes, key=lambda scene: scene.name)


def _loose_scenes(given: Path, skip: Sequence[Path]) -> list[Scene]:
    kinds = ", ".join(CLOUD_SUFFIXES)
    if not given.is_dir():
        if given.suffix.lower() not in CLOUD_SUFFIXES:
            raise InputError(f"is not a point cloud ({kinds})", source=given)
        return [Scene(given.stem, given)]
    skipped = [folder.resolve() for folder in skip]
    found = walk(given, CLOUD_SUFFIXES, recursive=True)
    if not (clouds := [path for path in found if not any(map(path.resolve().is_relative_to, skipped))]):
        raise InputError(f"holds no point cloud ({kinds})", source=given)
    return [Scene(path.relative_to(given).with_suffix("").as_posix(), path) for path in clouds]
