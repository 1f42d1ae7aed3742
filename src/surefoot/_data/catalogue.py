"""Every task's dataset formats, for a folder whose task is not known."""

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
from surefoot._files import user_path

# Each has `LAYOUTS` and `open_and_check`. Segmentation is last, since its plain folder would claim others.
_TASKS: dict[str, Any] = {"points": points, "lidar": lidar, "rotated": rotated, "segmentation": segmentation}


def task_and_format(path: Path, format: str | None = None) -> tuple[str, str]:
    layouts = {name: layout for task in _TASKS.values() for name, layout in task.LAYOUTS.items()}
    found = locate(path, layouts, format).format
    return next(name for name, task in _TASKS.items() if found in task.LAYOUTS), found


def check_any(path: Path, format: str | None = None, progress: Progress | None = None) -> DatasetReport:
    try:
        task, found = task_and_format(path, format)
    except UnknownLayoutError:
        refuse_full_release(user_path(path).resolve())
        raise
    return _TASKS[task].open_and_check(path, found, progress)[1]
