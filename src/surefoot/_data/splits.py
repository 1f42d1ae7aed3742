"""The names that splits go by, and making one where a dataset has none."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from surefoot._data.findings import Finding, first_few
from surefoot._data.folders import comparable, subfolders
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


Sample = TypeVar("Sample", bound=_Named)


def split_folders(parent: Path) -> dict[str, Path]:
    """The folders in `parent` that are named for a split, by the split's usual name."""
    found = subfolders(parent)
    splits: dict[str, Path] = {}
    for name, split in SPLIT_NAMES.items():
        if name in found and splits.setdefault(split, found[name]) is not found[name]:
            names = first_few([splits[split].name, found[name].name])
            raise InputError(f"has two {split} folders: {names}", source=parent, hint="Keep one of them.")
    return splits


def choose_split(splits: Mapping[str, tuple[Sample, ...]], name: str, root: Path) -> tuple[Sample, ...]:
    if samples := splits.get(SPLIT_NAMES.get(name.lower(), name)):
        return samples
    allowed = ", ".join(splits)
    hint = f"Its labelled splits are: {allowed}."
    raise InputError(f"has no labelled split {name!r}", source=root, value=name, allowed=allowed, hint=hint)


def hold_out(
    samples: Sequence[Sample], root: Path, *, noun: str, hint: str
) -> tuple[dict[str, tuple[Sample, ...]], Finding]:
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
