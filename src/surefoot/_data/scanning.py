"""Reading every sample of a dataset once, in parallel, and remembering what was in it."""

import hashlib
import json
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock

from surefoot._data.findings import Finding
from surefoot._data.folders import stamp
from surefoot._files import atomic_path, cache_folder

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
        root: Path,
        samples: Iterable[Sample],
        *,
        use_cache: bool = True,
        progress: Progress | None = None,
        earlier: Scan[Sample, Facts] | None = None,
    ) -> Scan[Sample, Facts]:
        """Read only the samples that changed since `earlier` or the cached scan."""
        stamps = {sample: stamp(*self.files(sample)) for sample in samples}
        facts: dict[Sample, Facts] = {}
        failures: list[Finding] = []
        cached = True
        if earlier and (use_cache or not earlier.cached):
            facts = {one: old for one, old in earlier.facts.items() if stamps.get(one) == earlier.stamps[one]}
            cached = earlier.cached
        if len(facts) < len(stamps):
            cache = self._cache_file(root) if use_cache else None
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
        rows = {self._key(sample, stamps[sample]): row for sample, row in facts.items()}
        body = json.dumps(rows, separators=(",", ":")).encode()
        with suppress(OSError), atomic_path(cache, durable=False) as scratch:
            scratch.write_bytes(_digest(body) + b"\n" + body)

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
