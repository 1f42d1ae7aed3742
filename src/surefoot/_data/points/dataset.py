"""A checked dataset of labelled clouds."""

from dataclasses import dataclass
from pathlib import Path

from surefoot._data.points.labels import LabelTable
from surefoot._data.points.scenes import Scene
from surefoot._data.splits import choose_split


@dataclass(frozen=True)
class PointDataset:
    format: str
    root: Path
    table: LabelTable
    splits: dict[str, tuple[Scene, ...]]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.table.classes

    def split(self, name: str) -> tuple[Scene, ...]:
        return choose_split(self.splits, name, self.root)
