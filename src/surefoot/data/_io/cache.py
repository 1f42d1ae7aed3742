"""Reading a dataset's files only once: caches of what the check found in them, and of their arrays."""

import hashlib
import json
import math
import mmap
import os
import shutil
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from filelock import FileLock

from surefoot._files import atomic_path, cache_folder
from surefoot.data._io.folders import stamp
from surefoot.data._io.text import guessed_files
from surefoot.data._report import Finding

Progress = Callable[[int, int], None]
Sample = TypeVar("Sample", bound=Hashable)
Facts = TypeVar("Facts", bound=tuple)

_MAX_THREADS = 16
_LOCK_SECONDS = 300


@dataclass(frozen=True)
class Scan(Generic[Sample, Facts]):
    """`facts` covers the readable samples, `failures` the rest. `cached` means none had to be read."""

    facts: dict[Sample, Facts]
    failures: tuple[Finding, ...]
    cached: bool
    stamps: dict[Sample, str]


@dataclass(frozen=True)
class Scanner(Generic[Sample, Facts]):
    """
    Attributes:
        name: Of its cache files. Change it whenever a file would be read differently.
        files: Those on which a sample's facts depend.
        read: A sample's facts, or a list of its errors. It runs on threads.
        facts: The named tuple of JSON values that `read` gives.
    """

    name: str
    files: Callable[[Sample], Sequence[Path]]
    read: Callable[[Sample], Facts | list[Finding]]
    facts: Callable[..., Facts]

    def __call__(
        self,
        root: Path | None,
        samples: Iterable[Sample],
        *,
        progress: Progress | None = None,
        earlier: Scan[Sample, Facts] | None = None,
    ) -> Scan[Sample, Facts]:
        """Read only the samples that changed since `earlier` or the scan cached for `root`."""
        stamps = {sample: stamp(*self.files(sample)) for sample in samples}
        facts: dict[Sample, Facts] = {}
        failures: list[Finding] = []
        cached = True
        if earlier:
            facts = {one: old for one, old in earlier.facts.items() if stamps.get(one) == earlier.stamps[one]}
            cached = earlier.cached
        if len(facts) < len(stamps):
            cache = self._cache_file(root) if root else None
            with one_process_at_a_time(cache):
                if cache:
                    facts |= self._load(cache, stamps)
                if unread := [sample for sample in stamps if sample not in facts]:
                    cached = False
                    failures = self._read_all(unread, facts, progress)
                    if cache:
                        self._save(cache, facts, stamps)
        in_order = {sample: facts[sample] for sample in stamps if sample in facts}
        return Scan(in_order, tuple(failures), cached, stamps)

    def _read_all(
        self, samples: list[Sample], facts: dict[Sample, Facts], progress: Progress | None
    ) -> list[Finding]:
        failures = []
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        pool = ThreadPoolExecutor(min(cores, _MAX_THREADS))  # the decoders release the GIL
        try:
            results = zip(samples, pool.map(self.read, samples), strict=True)
            for done, (sample, result) in enumerate(results, start=1):
                if isinstance(result, list):
                    failures += result
                else:
                    facts[sample] = result
                if progress:
                    progress(done, len(samples))
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the queue
        return failures

    def _cache_file(self, root: Path) -> Path:
        return cache_folder() / "checks" / f"{_digest(os.fsencode(root)).decode()[:32]}.{self.name}"

    def _load(self, cache: Path, stamps: dict[Sample, str]) -> dict[Sample, Facts]:
        try:
            digest, _, body = cache.read_bytes().partition(b"\n")
        except OSError:
            return {}
        rows = json.loads(body) if digest == _digest(body) else {}
        found = ((sample, rows.get(self._key(sample, mark))) for sample, mark in stamps.items())
        return {sample: self.facts(*row) for sample, row in found if row is not None}

    def _save(self, cache: Path, facts: dict[Sample, Facts], stamps: dict[Sample, str]) -> None:
        rows = {
            self._key(sample, stamps[sample]): row for sample, row in facts.items() if self._is_sure(sample)
        }
        body = json.dumps(rows, separators=(",", ":")).encode()
        with suppress(OSError), atomic_path(cache, durable=False) as scratch:
            scratch.write_bytes(_digest(body) + b"\n" + body)

    def _is_sure(self, sample: Sample) -> bool:
        return not guessed_files or guessed_files.isdisjoint(self.files(sample))

    def _key(self, sample: Sample, mark: str) -> str:
        return "\n".join([*map(str, self.files(sample)), mark])


@contextmanager
def one_process_at_a_time(cache: Path | None) -> Iterator[None]:
    """Let other ranks wait while one fills `cache`. Without the lock they only repeat its work."""
    with ExitStack() as stack:
        if cache:
            with suppress(OSError, NotImplementedError):
                cache.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(f"{cache}.lock", timeout=_LOCK_SECONDS))
        yield


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


Arrays = tuple[np.ndarray, ...]

_RESERVE_BYTES = 4 * 2**30  # Nothing is stored once the disk has less free: checkpoints need the room.
# A file is this header (signature, height, width), then each array.
_HEADER = struct.Struct("<32sQQ")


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
