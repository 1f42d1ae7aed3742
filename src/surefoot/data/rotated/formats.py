"""Opening a dataset of rotated boxes in any of its formats."""

from pathlib import Path
from typing import Any

from surefoot.data._io.cache import Progress
from surefoot.data._locate import locate
from surefoot.data.rotated.assemble import assemble
from surefoot.data.rotated.check import RotatedReport, check_dataset
from surefoot.data.rotated.dataset import RotatedDataset
from surefoot.data.rotated.layouts import coco, yolo
from surefoot.data.rotated.layouts.dota import Dota

# In the order that they are tried. Each is a `Layout` that also has `read(root) -> Listing`.
LAYOUTS: dict[str, Any] = {
    "dota": Dota(),
    "dota-v1.5": Dota("1.5"),
    "dota-v2.0": Dota("2.0"),
    "yolo": yolo,
    "coco": coco,
}


def open_and_check(
    path: Path | str, format: str | None = None, progress: Progress | None = None
) -> tuple[RotatedDataset, RotatedReport]:
    """Read the dataset at, just above or just below `path`. `progress` counts the images verified."""
    root, format, notes = locate(path, LAYOUTS, format)
    listing = LAYOUTS[format].read(root)
    listing.findings[:0] = notes
    dataset = assemble(format, root, listing, progress)
    return dataset, check_dataset(dataset)


def open_dataset(
    path: Path | str, format: str | None = None, progress: Progress | None = None
) -> RotatedDataset:
    """Like `open_and_check`, but raises for the dataset's errors."""
    dataset, report = open_and_check(path, format, progress)
    report.raise_for_errors()
    return dataset
