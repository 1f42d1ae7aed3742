"""Reading every file of a dataset once, in parallel, and remembering what was in it.

The facts kept are free of any label map. Class inference and the check therefore share them, and an edited
class list takes effect without a file being read again.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from PIL import Image

from surefoot._data.findings import Finding
from surefoot._data.folders import stamp
from surefoot._data.images import open_image, verify_image
from surefoot._data.segmentation.dataset import Sample
from surefoot._data.segmentation.masks import read_mask
from surefoot._files import atomic_path, cache_folder
from surefoot.errors import InputError

Progress = Callable[[int, int], None]

CACHE_VERSION = 1  # raise it whenever a file would be read differently
MAX_COLOURS = 4096
_MAX_THREADS = 16
_LOCK_SECONDS = 300


class SampleFacts(NamedTuple):
    """`values`, the `colours` that they show as, and their pixel `counts` run in parallel."""

    stamp: str
    image_size: list[int]
    orientation: int
    mask_size: list[int]
    is_colour: bool
    has_palette: bool
    values: list[int]
    colours: list[int]
    counts: list[int]


@dataclass(frozen=True)
class Scan:
    """`facts` covers the readable samples, `failures` the rest. `cached` means none had to be read."""

    facts: dict[Sample, SampleFacts]
    failures: tuple[Finding, ...]
    cached: bool


def scan_samples(
    root: Path,
    samples: Iterable[Sample],
    *,
    use_cache: bool = True,
    progress: Progress | None = None,
    earlier: Scan | None = None,
) -> Scan:
    """Gather the facts of `samples`, reading only those that changed since `earlier` or the cached scan."""
    stamps = {sample: stamp(sample.image, sample.mask) for sample in samples}
    facts: dict[Sample, SampleFacts] = {}
    cached = True

    def adopt(known: dict[Sample, SampleFacts]) -> None:
        facts.update({sample: old for sample, old in known.items() if stamps.get(sample) == old.stamp})

    if earlier and (use_cache or not earlier.cached):
        adopt(earlier.facts)
        cached = earlier.cached
    failures: list[Finding] = []
    if len(facts) < len(stamps):
        cache = _cache_file(root) if use_cache else None
        with _one_rank_at_a_time(cache):
            if cache:
                adopt(_load(cache, stamps))
            if unread := {sample: mark for sample, mark in stamps.items() if sample not in facts}:
                cached = False
                failures = _read_all(unread, facts, progress)
                if cache:
                    _save(cache, facts)
    return Scan({sample: facts[sample] for sample in stamps if sample in facts}, tuple(failures), cached)


def _read_all(
    stamps: dict[Sample, str], facts: dict[Sample, SampleFacts], progress: Progress | None
) -> list[Finding]:
    failures = []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, _MAX_THREADS))  # the decoders release the GIL
    try:
        results = pool.map(_read, stamps, stamps.values())
        for done, (sample, result) in enumerate(zip(stamps, results, strict=True), start=1):
            if isinstance(result, SampleFacts):
                facts[sample] = result
            else:
                failures += result
            if progress:
                progress(done, len(stamps))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the queue
    return failures


def _read(sample: Sample, mark: str) -> SampleFacts | list[Finding]:
    failures = []
    try:
        image = verify_image(sample.image)
    except InputError as error:
        failures.append(Finding("error", sample.image, error.problem, error.hint))
    try:
        mask = read_mask(sample.mask)
        with open_image(sample.mask) as opened:
            opened.picture.verify()  # decoding skips PNG checksums, and a flipped bit is another label
        values, counts = _count(mask.values)
        if mask.is_colour and len(values) > MAX_COLOURS:
            hint = "A mask has one flat colour per class. Are images and masks the right way round?"
            raise InputError(f"has {len(values)} colours, like a photograph", hint=hint)
    except InputError as error:
        failures.append(Finding("error", sample.mask, error.problem, error.hint))
    return failures or SampleFacts(
        stamp=mark,
        image_size=list(image.size),
        orientation=image.orientation,
        mask_size=list(mask.values.shape),
        is_colour=mask.is_colour,
        has_palette=mask.palette is not None,
        values=values.tolist(),
        colours=mask.colours_of(values).tolist(),
        counts=counts.tolist(),
    )


def _count(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if values.dtype != np.uint8:
        return np.unique(values, return_counts=True)
    histogram = np.array(Image.fromarray(values).histogram())  # bincount would first copy to int64
    present = np.flatnonzero(histogram)
    return present, histogram[present]


def _cache_file(root: Path) -> Path:
    return cache_folder() / "checks" / f"{_digest(os.fsencode(root)).decode()[:32]}.v{CACHE_VERSION}"


@contextmanager
def _one_rank_at_a_time(cache: Path | None) -> Iterator[None]:
    """Let other ranks wait for the first one's result. Without the lock they only repeat its work."""
    with ExitStack() as stack:
        if cache:
            with suppress(OSError, NotImplementedError):
                cache.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(f"{cache}.lock", timeout=_LOCK_SECONDS))
        yield


def _load(cache: Path, samples: Iterable[Sample]) -> dict[Sample, SampleFacts]:
    try:
        digest, _, body = cache.read_bytes().partition(b"\n")
    except OSError:
        return {}
    rows = json.loads(body) if digest == _digest(body) else {}
    return {sample: SampleFacts(*row) for sample in samples if (row := rows.get(_key(sample)))}


def _save(cache: Path, facts: dict[Sample, SampleFacts]) -> None:
    body = json.dumps({_key(sample): row for sample, row in facts.items()}, separators=(",", ":")).encode()
    with suppress(OSError), atomic_path(cache, durable=False) as scratch:
        scratch.write_bytes(_digest(body) + b"\n" + body)


def _key(sample: Sample) -> str:
    return f"{sample.image}\n{sample.mask}"


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
