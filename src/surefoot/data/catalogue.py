"""Every task's dataset formats, for a folder whose task is not known."""

from pathlib import Path
from typing import Any

from surefoot._files import user_path
from surefoot.data._io.cache import Progress
from surefoot.data._locate import UnknownLayoutError, locate
from surefoot.data._report import DatasetReport
from surefoot.data.lidar import formats as lidar
from surefoot.data.points import formats as points
from surefoot.data.rotated import formats as rotated
from surefoot.data.segmentation import formats as segmentation
from surefoot.data.segmentation.layouts.ade20k import refuse_full_release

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
