"""The names that splits go by, and making one where a dataset has none."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Protocol, TypeVar

from surefoot.data._io.folders import comparable, entries, first_folder, subfolders
from surefoot.data._io.images import IMAGE_SUFFIXES
from surefoot.data._io.text import Line, read_lines
from surefoot.data._report import Finding, first_few
from surefoot.errors import InputError

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_HOLD_OUT_ONE_IN = 10


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=_Named)


def split_folders(parent: Path) -> dict[str, Path]:
    """The folders in `parent` that are named for a split, by the split's usual name."""
    found = subfolders(parent)
    splits: dict[str, Path] = {}
    for name, split in SPLIT_NAMES.items():
        if name in found and splits.setdefault(split, found[name]) is not found[name]:
            names = first_few([splits[split].name, found[name].name])
            raise InputError(f"has two {split} folders: {names}", source=parent, hint="Keep one of them.")
    return splits


def hold_out(
    samples: Sequence[Named], root: Path, *, noun: str, hint: str
) -> tuple[dict[str, tuple[Named, ...]], Finding]:
    """Splits with a tenth of `samples` kept for validation, and the warning that says so."""
    count = len(samples) // _HOLD_OUT_ONE_IN
    if not count:
        problem = f"there are no splits, and {len(samples)} {noun} are too few to hold any out for validation"
        return {"train": tuple(samples)}, Finding("warning", root, problem, hint)
    held = set(sorted((sample.name for sample in samples), key=_rank)[:count])
    splits = {
        "train": tuple(sample for sample in samples if sample.name not in held),
        "val": tuple(sample for sample in samples if sample.name in held),
    }
    problem = f"there are no splits, so {count} of {len(samples)} {noun} are held out for validation"
    return splits, Finding("warning", root, problem, hint)


def _rank(name: str) -> bytes:
    """The same on every machine, and nearly the same order as samples are added."""
    return hashlib.sha256(os.fsencode(comparable(name))).digest()


Sample = TypeVar("Sample")

LIST_FOLDERS = ("imagesets", "splits")

_VOC_FOLDERS = ("segmentation", "main")
_SUFFIXES = (*IMAGE_SUFFIXES, ".txt", ".bin", ".npy", ".pcd", ".ply")
_PADDING = " \t,;\"'"


class FileIndex:
    """Finds files by the paths that another machine knew them by: the longest matching tail decides."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._by_tail: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in paths:
            *folders, name = _parts(str(path))
            for last in (name, name.rpartition(".")[0]):
                for start in range(len(folders) + 1):
                    self._by_tail[*folders[start:], last].append(path)

    def __bool__(self) -> bool:
        return bool(self._by_tail)

    def find(self, text: str) -> list[Path]:
        """The best matches. Failing the stated extension, or with none, any will do."""
        *folders, name = _parts(text)[-16:]
        stem = name.rpartition(".")[0] if name.endswith(_SUFFIXES) else name
        tails = ((*folders[start:], last) for start in range(len(folders) + 1) for last in (name, stem))
        return next((self._by_tail[tail] for tail in tails if tail in self._by_tail), [])


def find_lists(root: Path, splits: Container[str] = ("train", "val", "test")) -> dict[str, Path]:
    """By split, from the first of the usual places that has any."""
    folder = first_folder(root, LIST_FOLDERS)
    for place in filter(None, [folder, folder and first_folder(folder, _VOC_FOLDERS), root]):
        files = {entry.name.lower(): place / entry.name for entry in entries(place)}
        named = ((split, files.get(f"{name}.txt")) for name, split in SPLIT_NAMES.items())
        if lists := {split: path for split, path in named if path and split in splits}:
            return lists
    return {}


def listed_names(path: Path) -> list[Line]:
    lines = (line._replace(text=line.text.strip(_PADDING)) for line in read_lines(path))
    return [line for line in lines if line.text and line.text[0] != "#"]


def listed_splits(
    by_file: Mapping[Path, Sample],
    lists: Mapping[str, Sequence[Path]],
    root: Path,
    findings: list[Finding],
    noun: str,
) -> dict[str, tuple[Sample, ...]]:
    """Without a list for training, it gets what no list takes. Adds to `findings`."""
    index, rest = FileIndex(by_file), dict(by_file)
    splits = {}
    for split, paths in lists.items():
        samples, errors = {}, []
        for line in chain.from_iterable(map(listed_names, paths)):
            if len(matches := index.find(line.text)) == 1:
                samples[matches[0]] = by_file[matches[0]]
            else:
                problem = f"{line.text!r} names {f'several {noun}s' if matches else f'no labelled {noun}'}"
                errors.append(Finding("error", line.path, f"line {line.number}: {problem}"))
        if samples or split != "test":  # the test files are often left out, and their list left in
            findings += errors
        if shared := [file.name for file in samples if rest.pop(file, None) is None]:
            findings.append(Finding("warning", paths[0], f"also in another split: {first_few(shared, 3)}"))
        splits[split] = tuple(samples.values())
    if "train" not in splits:
        splits = {"train": tuple(rest.values()), **splits}
    elif rest:
        names = first_few([file.name for file in rest], 3)
        findings.append(Finding("warning", root, f"{noun}s in no list are left out: {names}"))
    return {split: part for split, part in splits.items() if part or split == "train"}


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]+", comparable(path))
