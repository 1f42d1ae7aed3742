"""The check that comes before training."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from surefoot._engine.terminal import Terminal
from surefoot.data._io.cache import Progress
from surefoot.data._registry import checked, read_dataset
from surefoot.data._report import DatasetReport, shorten

Dataset = TypeVar("Dataset")
Report = TypeVar("Report", bound=DatasetReport)

_WARNINGS_SHOWN = 5


def open_and_check(task: str, data: Path, format: str | None, progress: Progress) -> tuple[Any, Any]:
    dataset = checked(read_dataset(data, task, format), progress)
    return dataset, dataset.report


def open_checked(
    open_and_check: Callable[[Path, str | None, Progress], tuple[Dataset, Report]],
    data: Path,
    format: str | None,
    terminal: Terminal,
) -> tuple[Dataset, Report]:
    """Raise for the dataset's errors, and show its first warnings."""
    with terminal.bar("Checking the dataset") as progress:
        dataset, report = open_and_check(data, format, progress)
    report.raise_for_errors()
    for finding in report.warnings[:_WARNINGS_SHOWN]:
        terminal.warn(f"{shorten(finding.file, report.root)}: {finding.problem}")
    if len(report.warnings) > _WARNINGS_SHOWN:
        terminal.warn(f"and {len(report.warnings) - _WARNINGS_SHOWN} more, which `surefoot check` lists")
    return dataset, report
