"""Every task's dataset formats, for `surefoot check`, which is given no model."""

from pathlib import Path
from typing import Any

from surefoot._data.lidar import formats as lidar
from surefoot._data.locate import UnknownLayoutError, locate
from surefoot._data.points import formats as points
from surefoot._data.report import DatasetReport
from surefoot._data.rotated import formats as rotated
from surefoot._data.scanning import Progress
from surefoot._data.segmentation import formats as segmentation
from surefoot._data.segmentation.layouts.ade20k import refuse_full_release

# Each has `LAYOUTS` and `open_and_check`. Segmentation is last, since its plain folder would claim others.
_TASKS: tuple[Any, ...] = (points, lidar, rotated, segmentation)


def check_any(path: Path, format: str | None = None, progress: Progress | None = None) -> DatasetReport:
    layouts = {name: layout for task in _TASKS for name, layout in task.LAYOUTS.items()}
    try:
        found = locate(path, layouts, format).format
    except UnknownLayoutError:
        refuse_full_release(path.expanduser().resolve())
        raise
    task = next(task for task in _TASKS if found in task.LAYOUTS)
    return task.open_and_check(path, found, progress)[1]
