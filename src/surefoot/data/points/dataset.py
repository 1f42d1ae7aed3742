"""A checked dataset of labelled clouds."""

from dataclasses import dataclass
from pathlib import Path

from surefoot.data._splits import choose_split
from surefoot.data.points.labels import LabelTable
from surefoot.data.points.scenes import Scene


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
