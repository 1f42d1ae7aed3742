"""The lines that introduce a run, in the terminal and in its report."""

from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Protocol


class _Dataset(Protocol):
    @property
    def root(self) -> Path: ...

    @property
    def format(self) -> str: ...

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def splits(self) -> Mapping[str, Sized]: ...


def model_fact(name: str, model: Any, pretrained: str | None) -> str:
    millions = sum(value.numel() for value in model.parameters()) / 1e6
    backbone = f" on {backbone}" if (backbone := model.options.get("backbone")) else ""
    return f"{name}{backbone}, {millions:.2f} M parameters, from {pretrained or 'scratch'}"


def data_fact(dataset: _Dataset) -> str:
    classes = f"{len(dataset.classes)} class{'es' * (len(dataset.classes) != 1)}"
    counts = ", ".join(f"{len(samples):,} {split}" for split, samples in dataset.splits.items())
    return f"{dataset.root.name} ({dataset.format}), {classes}; {counts}"
