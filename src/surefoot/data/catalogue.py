"""Every task's dataset formats, for a folder whose task is not known."""

from pathlib import Path
from typing import Any

from surefoot._files import user_path
from surefoot.data._formats.ade20k import refuse_full_release
from surefoot.data._io.cache import Progress
from surefoot.data._locate import UnknownLayoutError, locate
from surefoot.data._registry import _Layout, checked, formats, read_dataset
from surefoot.data.lidar import formats as lidar
from surefoot.data.points import formats as points

_TASKS: dict[str, Any] = {"points": points, "lidar": lidar}


def task_and_format(path: Path, format: str | None = None) -> tuple[str, str]:
    layouts = {name: layout for task in _TASKS.values() for name, layout in task.LAYOUTS.items()}
    found = locate(path, layouts | {name: _Layout(one) for name, one in formats().items()}, format).format
    return next((name for name, task in _TASKS.items() if found in task.LAYOUTS), None) or formats()[
        found
    ].task, found


def check_any(path: Path, format: str | None = None, progress: Progress | None = None) -> Any:
    try:
        task, found = task_and_format(path, format)
    except UnknownLayoutError:
        refuse_full_release(user_path(path).resolve())
        raise
    if task in _TASKS:
        return _TASKS[task].open_and_check(path, found, progress)[1]
    return checked(read_dataset(path, task, found), progress).report
