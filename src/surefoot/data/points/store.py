"""Prepared scenes on disk, a safetensors file each, from which training maps just the rows that it needs."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save

from surefoot._files import atomic_path
from surefoot.data._io.folders import stamp
from surefoot.data.points.preparing import Preparation, Prepared, compared
from surefoot.data.points.scenes import Scene
from surefoot.data.points.voxels import Views, Voxels
from surefoot.errors import InputError

VERSION = 1  # Raise it whenever a scene would be prepared differently.

_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_LENGTH_BYTES = 8
_FILES_KEPT_OPEN = 64


class Entry(NamedTuple):
    """Where a scene is kept, and the digest of all that it must have been made from."""

    scene: Scene
    path: Path
    signature: str

    def is_ready(self) -> bool:
        return _map(self.path, self.signature) is not None

    def open(self) -> Prepared:
        arrays = _opened(self.path, self.signature)
        voxels = Voxels(**{field.name: arrays[field.name] for field in fields(Voxels)})
        return Prepared(self.scene, voxels, Views(*(arrays[f"view_{name}"] for name in Views._fields)))

    def write(self, voxels: Voxels, views: Views) -> None:
        arrays = vars(voxels) | {f"view_{name}": array for name, array in views._asdict().items()}
        header = {"format": "surefoot-voxels", "version": str(VERSION), "signature": self.signature}
        content = save({name: np.ascontiguousarray(array) for name, array in arrays.items()}, header)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(self.path) as scratch:
                scratch.write_bytes(content)
        except OSError as error:
            hint = "Free some space, or choose another disk with decoded_cache=FOLDER."
            raise InputError(f"cannot be written: {error.strerror}", source=self.path, hint=hint) from None


@dataclass(frozen=True)
class Store:
    """
    Attributes:
        variant: Tells apart the copies of a cloud that are to be kept side by side.
    """

    folder: Path
    how: Preparation
    variant: str

    def entry(self, scene: Scene) -> Entry:
        """Its path does not depend on what the files hold, so a changed scene replaces its old copy."""
        name = _digest([scene.cloud, self._how_digest, self.variant])
        cameras = [(photo.path, photo.lens, photo.pose.tolist()) for photo in scene.photos]
        files = [*scene.files, *chain.from_iterable(compared(scene.photos).values())]
        signature = _digest([VERSION, name, files, stamp(*files), scene.pose.tolist(), cameras])
        return Entry(scene, self.folder / name[:2] / f"{name[2:32]}.safetensors", signature)

    @cached_property
    def _how_digest(self) -> str:
        return _digest([self.how])


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(map(repr, parts)))).hexdigest()


@lru_cache(maxsize=_FILES_KEPT_OPEN)
def _opened(path: Path, signature: str) -> dict[str, np.ndarray]:
    if (arrays := _map(path, signature)) is None:
        hint = "Run the command again, with --resume if it was training, and it will be made anew."
        raise InputError("was removed or replaced while it was in use", source=path, hint=hint)
    return arrays


def _map(path: Path, signature: str) -> dict[str, np.ndarray] | None:
    """None for a file that is missing, stale or cut short. The library's own reader would copy each array."""
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        header = json.loads(content[_LENGTH_BYTES:start])
        if header.pop("__metadata__")["signature"] != signature:
            return None
        return {
            name: np.ndarray(one["shape"], _TYPES[one["dtype"]], content, start + one["data_offsets"][0])
            for name, one in header.items()
        }
    except (OSError, ValueError, KeyError, TypeError):
        return None
