"""What the two tasks on point clouds share: taking users' samples, and finding a plugin's to predict on."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from surefoot._files import user_path
from surefoot.data._classes import file_safe
from surefoot.data._dataset import Dataset, Sample, as_array
from surefoot.data._io.cache import Progress
from surefoot.data._io.clouds import read_point_labels
from surefoot.data._io.folders import comparable
from surefoot.data._locate import UnknownLayoutError, locate
from surefoot.data._registry import Format
from surefoot.data._report import Finding, first_few
from surefoot.data._samples import UserSplit, naming, resolved, user_splits
from surefoot.errors import InputError

CLOUD_FOLDERS = (
    *("points", "clouds", "pointclouds", "point_clouds", "point_cloud", "pointcloud"),
    *("lidar", "scans", "velodyne", "pcd", "ply"),
)
_DEEPEST_CLOUD = 5  # KITTI-360's windows are this many folders below its root.


@dataclass(frozen=True, eq=False)
class Given:
    """A user's sample, which is fetched each time that it is needed."""

    samples: UserSplit
    split: str
    index: int

    @property
    def name(self) -> str:
        return self.samples.name(self.index)

    @contextmanager
    def open(self) -> Iterator[Sample]:
        """Errors within the block name it."""
        sample = self.samples.fetch(self.index)
        with naming(sample.name):
            yield sample

    def changed(self) -> InputError:
        hint = (
            "A sample must be the same each time that it is fetched. Give random augmentation as transform=."
        )
        return InputError("has changed since it was checked", source=self.name, hint=hint)


class CloudDataset(Dataset):
    """Its samples have a `source`, and a `digest` of their content if they are a user's.

    Attributes:
        unlabelled: What is in no split, such as the clouds of a benchmark's test set.
    """

    unlabelled: Sequence[Any] = ()

    def split(self, name: str) -> Sequence[Any]:
        if name.lower() == "trainval" and "trainval" not in self.splits:
            trained = {one.digest or one.source for one in self.split("train")}
            others = (one for one in self.split("val") if (one.digest or one.source) not in trained)
            return (*self.split("train"), *others)
        return super().split(name)

    def _take(
        self,
        other: Dataset,
        is_own: Callable[[Any], bool],
        adopt: Callable[[Given], Any],
        progress: Progress | None,
    ) -> None:
        """Take `other`'s samples. `adopt` reads a user's, and gives None for an unlabelled test one."""
        if not isinstance(other, CloudDataset):
            user_splits(other, ())  # which refuses bad classes, and a dataset with no samples
        self._adopt(other)
        findings, unlabelled, splits = list(other._findings), list(self.unlabelled), {}
        done, total = count(1), sum(map(len, other.splits.values()))
        for split, items in other.splits.items():
            samples, kept = UserSplit(split, items, ("points",)), []
            for index in range(len(samples)):
                if samples.is_fixed and is_own(items[index]):
                    kept.append(items[index])
                    continue
                given = Given(samples, split, index)
                try:
                    sample = adopt(given)
                    (kept if sample else unlabelled).append(sample or given)
                except InputError as error:
                    findings.append(Finding.of(error.source or given.name, error))
                if progress:
                    progress(next(done), total)
            if kept or isinstance(other, CloudDataset) or (len(samples) and split != "test"):
                splits[split] = tuple(kept)
        self.splits, self._findings, self.unlabelled = splits, tuple(findings), unlabelled


def loaded(source: Any, convert: Callable[[Any], Any] = as_array) -> Any:
    """The array or the path that part of a sample is, or that its function gives."""
    return None if source is None else resolved(source if callable(source) else lambda: source, convert)


def labels_of(sample: Sample) -> np.ndarray | None:
    labels = loaded(sample._labels)
    return read_point_labels(labels) if isinstance(labels, Path) else labels


def checked_points(points: np.ndarray | None, widths: Sequence[int], columns: str) -> np.ndarray:
    if points is None or points.ndim != 2 or points.shape[1] not in widths or points.dtype.kind not in "fiu":
        allowed = f"numbers of shape (N, {' or '.join(map(str, widths))}): {columns}"
        raise unexpected("points", points, allowed)
    return points


def checked_labels(labels: np.ndarray | None, count: int, noun: str, classes: Sequence[str]) -> np.ndarray:
    """`(count,)` int64, one for each `noun`."""
    hint = f"A label is a place in the classes, {first_few(classes, 20)}, or -1 for none."
    if labels is None or labels.shape != (count,) or labels.dtype.kind not in "fiub":
        raise unexpected("labels", labels, f"whole numbers of shape ({count},), one for each {noun}", hint)
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
    if len(odd := np.flatnonzero((whole != labels) | (whole < -1) | (whole >= len(classes)))):
        allowed = f"a whole number from -1 to {len(classes) - 1}"
        problem = f"the label of {noun} {odd[0]:,} is {labels[odd[0]]}, but must be {allowed}"
        raise InputError(problem, argument="labels", position=(int(odd[0]),), allowed=allowed, hint=hint)
    return whole


def require_finite(points: np.ndarray) -> None:
    if not (good := np.isfinite(points)).all():
        row = int(good.all(1).argmin())
        problem = f"point {row:,} is {points[row].tolist()}, but must be finite"
        raise InputError(problem, argument="points", position=(row,))


def unexpected(name: str, value: np.ndarray | None, allowed: str, hint: str | None = None) -> InputError:
    found = "missing" if value is None else f"{value.dtype} of shape {value.shape}"
    return InputError(f"{name} are {found}, but must be {allowed}", argument=name, allowed=allowed, hint=hint)


def digest_of(*parts: Any) -> str:
    """Of arrays, and of whatever NumPy makes one of."""
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, parts):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def dataset_around(path: Path, known: Mapping[str, Format]) -> tuple[Path, Format] | None:
    """The root and the format of the dataset that `path` is in, or is just above."""
    for folder in [path, *path.parents[:_DEEPEST_CLOUD]]:
        for format in known.values():
            with suppress(InputError, OSError):  # A folder that cannot be listed.
                if folder.is_dir() and format.recognise(folder):
                    return folder, format
    if known and path.is_dir():
        with suppress(UnknownLayoutError):
            root, name, _ = locate(path, known)
            if root.is_relative_to(path.resolve()):
                return path / root.relative_to(path.resolve()), known[name]
    return None


def listed_samples(dataset: Dataset, root: Path) -> list[tuple[str, Path, Given]]:
    """A plugin's, to predict on: a distinct name that is fit for a file, its source, and the sample."""
    names, sources, samples = [], [], []
    for split, items in dataset.splits.items():
        fetched = UserSplit(split, items, ("points",))
        for index in range(len(fetched)):
            sample = fetched.fetch(index)
            parts = [file_safe(part) for part in sample.name.split("/") if part.strip(". ")]
            names.append("/".join(parts) or f"{split}[{index}]")
            sources.append(_file_of(sample) or root / split / names[-1])
            samples.append(Given(fetched, split, index))
    for form in ("{0}", "{1.split}/{0}", "{1.split}/{0}[{1.index}]"):
        distinct = list(map(form.format, names, samples))
        if len(set(map(comparable, distinct))) == len(names):
            break
    return list(zip(distinct, sources, samples, strict=True))


def by_path(samples: list[Any], root: Path) -> dict[Path, list[Any]]:
    """Those that each file is, or each folder holds, by their `source`."""
    found = defaultdict(list)
    for sample in samples:
        for path in (sample.source, *sample.source.parents):
            found[path].append(sample)
    return found | dict.fromkeys((root, *root.parents), samples)


def _file_of(sample: Sample) -> Path | None:
    """The path that its points are, or the one that their function was given."""
    values = sample._points.args if isinstance(sample._points, partial) else [sample._points]
    paths = [value for value in values if isinstance(value, PathLike) or value is sample._points]
    if len(paths) == 1 and isinstance(paths[0], str | PathLike):
        return user_path(paths[0]).absolute()
    return None
