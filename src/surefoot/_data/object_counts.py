"""What the count of each class's objects says about a dataset for detection."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from surefoot._data.findings import Finding, Severity, first_few


class _Dataset(Protocol):
    @property
    def root(self) -> Path: ...

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def findings(self) -> Sequence[Finding]: ...


def count_columns(class_objects: Mapping[str, Sequence[int]]) -> dict[str, list[str]]:
    """For a report's `class_columns`, from each split's counts."""
    return {
        f"{split} objects": [f"{count:,}" if count else "none" for count in counts]
        for split, counts in class_objects.items()
    }


def absent_classes(
    dataset: _Dataset, training: np.ndarray | None, *, sample: str, if_none: Severity = "error"
) -> Iterator[Finding]:
    """`training` counts each class's objects in that split, and `if_none` is how bad it is to have none."""
    if training is None:
        yield Finding("warning", dataset.root, "there is no training split, so it can only be evaluated on")
    elif not training.any():
        if all(finding.severity != "error" for finding in dataset.findings):  # which would be the cause
            yield Finding(if_none, dataset.root, f"no training {sample} has an object")
    elif absent := [name for name, count in zip(dataset.classes, training, strict=True) if not count]:
        problem = f"{len(absent)} of {len(dataset.classes)} classes never occur in training"
        yield Finding("warning", dataset.root, f"{problem}: {first_few(absent)}", "They cannot be learnt.")
