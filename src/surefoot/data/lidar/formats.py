"""Opening a LiDAR dataset in any of its formats."""

from pathlib import Path
from typing import Any

from surefoot.data._io.cache import Progress
from surefoot.data._locate import locate
from surefoot.data.lidar.assemble import assemble
from surefoot.data.lidar.check import LidarReport, check_dataset
from surefoot.data.lidar.dataset import LidarDataset
from surefoot.data.lidar.layouts import kitti, plain

# In the order that they are tried. Each is a `Layout` that also has `read(root) -> Listing`.
LAYOUTS: dict[str, Any] = {"kitti": kitti, "clouds": plain}


def open_and_check(
    path: Path | str, format: str | None = None, progress: Progress | None = None
) -> tuple[LidarDataset, LidarReport]:
    """Read the dataset at, just above or just below `path`. `progress` counts the scans read."""
    root, format, notes = locate(path, LAYOUTS, format)
    listing = LAYOUTS[format].read(root)
    listing.findings[:0] = notes
    dataset, scan = assemble(format, listing, progress)
    facts = {one.entry.cloud: found for one, found in scan.facts.items()}
    return dataset, check_dataset(dataset, facts, unlabelled=listing.unlabelled, cached=scan.cached)


def open_dataset(
    path: Path | str, format: str | None = None, progress: Progress | None = None
) -> LidarDataset:
    """Like `open_and_check`, but raises for the dataset's errors."""
    dataset, report = open_and_check(path, format, progress)
    report.raise_for_errors()
    return dataset
