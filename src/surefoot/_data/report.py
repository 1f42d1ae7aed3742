"""What `surefoot check` reports, whatever the task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from surefoot._data.findings import Finding, raise_for_errors


@dataclass(frozen=True, kw_only=True)
class DatasetReport(ABC):
    """What a dataset holds, and what is wrong with it. A task adds fields, which JSON must be able to hold.

    Attributes:
        cached: Whether every file was known from an earlier check.
    """

    format: str
    root: Path
    classes: tuple[str, ...]
    findings: tuple[Finding, ...]
    cached: bool

    @abstractmethod
    def summary(self) -> str:
        """The samples of each split, in a line."""

    @abstractmethod
    def class_columns(self) -> dict[str, list[str]]:
        """By title, a cell for each class. One cell more is for what has no label."""

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "warning")

    @property
    def ok(self) -> bool:
        return not self.errors

    def raise_for_errors(self) -> None:
        raise_for_errors(self.findings, self.root)

    def to_json(self) -> dict[str, Any]:
        content = {field.name: _with_lists(getattr(self, field.name)) for field in fields(self)}
        findings = [finding.to_json() for finding in (*self.errors, *self.warnings)]
        return {"ok": self.ok, **content, "root": str(self.root), "findings": findings}


def shares(counts: tuple[int, ...]) -> list[str]:
    """Cells for `class_columns`."""
    total = sum(counts)
    return [_percent(count / total) if count else "none" for count in counts]


def _percent(share: float) -> str:
    return f"{share:.2%}" if share >= 1e-4 else "<0.01%"


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value
