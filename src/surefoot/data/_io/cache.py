"""Decoding a dataset's files only once."""

import hashlib
import math
import mmap
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from surefoot._files import atomic_path
from surefoot.data._io.folders import stamp

Arrays = tuple[np.ndarray, ...]

_LOCK_SECONDS = 300
_RESERVE_BYTES = 4 * 2**30  # Nothing is stored once the disk has less free: checkpoints need the room.
# A file is this header (signature, height, width), then each array.
_HEADER = struct.Struct("<32sQQ")


@contextmanager
def one_process_at_a_time(cache: Path | None) -> Iterator[None]:
    """Let other ranks wait while one fills `cache`. Without the lock they only repeat its work."""
    with ExitStack() as stack:
        if cache:
            with suppress(OSError, NotImplementedError):
                cache.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(f"{cache}.lock", timeout=_LOCK_SECONDS))
        yield


@dataclass(frozen=True)
class ArrayCache:
    """Decodes a sample once, and memory-maps it from `folder` after that. Processes may share the folder.

    Attributes:
        pixels: The type of a pixel in each array, such as `np.dtype((np.uint8, 3))`.
        meaning: Whatever, besides the files, decides the arrays.
        alone: Other processes wait for one's copy, and do not fill the memory with their own.
    """

    folder: Path
    pixels: tuple[np.dtype, ...]
    meaning: str
    alone: bool = False

    def load(self, files: Sequence[Path], decode: Callable[[], Arrays]) -> Arrays:
        # Named by path alone, so that a changed sample replaces its old copy.
        name = hashlib.sha256(os.fsencode("\n".join(map(str, files)))).hexdigest()
        path = self.folder / name[:2] / name[2:32]
        signature = hashlib.sha256(f"{self.meaning}\n{stamp(*files)}".encode()).digest()
        if stored := self._map(path, signature):
            return stored
        with one_process_at_a_time(path if self.alone else None):
            if self.alone and (stored := self._map(path, signature)):
                return stored
            arrays = decode()
            with suppress(OSError):
                self._store(path, signature, arrays)
        return arrays

    def _map(self, path: Path, signature: bytes) -> Arrays | None:
        try:
            with path.open("rb") as file:
                # Copy-on-write, so that callers may change the arrays as they may fresh ones.
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            found, *size = _HEADER.unpack_from(content)
        except (OSError, ValueError, struct.error):
            return None
        starts = [_HEADER.size]
        for pixel in self.pixels:
            starts.append(starts[-1] + math.prod(size) * pixel.itemsize)
        if found != signature or len(content) != starts.pop():
            return None
        return tuple(
            np.ndarray((*size, *pixel.shape), pixel.base, content, start)
            for pixel, start in zip(self.pixels, starts, strict=True)
        )

    def _store(self, path: Path, signature: bytes, arrays: Arrays) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free < _RESERVE_BYTES + sum(array.nbytes for array in arrays):
            return
        # "x": workers on two machines can have one process id, and so one scratch name.
        with atomic_path(path, durable=False) as scratch, scratch.open("xb") as file:
            file.write(_HEADER.pack(signature, *arrays[0].shape[:2]))
            for array in arrays:
                file.write(array.data)
