"""What a dataset check has to say, whatever the task."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from surefoot.errors import InputError

Severity = Literal["error", "warning"]
_ERRORS_NAMED = 5


@dataclass(frozen=True)
class Finding:
    """A problem with a file or folder. An error stops training; a warning is only shown."""

    severity: Severity
    file: Path
    problem: str
    hint: str | None = None

    @classmethod
    def of(cls, file: Path, error: InputError) -> Self:
        return cls("error", file, error.problem, error.hint)

    def __str__(self) -> str:
        return str(InputError(self.problem, source=self.file, hint=self.hint))

    def to_json(self) -> dict[str, str | None]:
        return {"severity": self.severity, "file": str(self.file), "problem": self.problem, "hint": self.hint}


def raise_for_errors(findings: Iterable[Finding], root: Path) -> None:
    """Raise one `InputError` that names the first few files with errors, if there are any."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if not errors:
        return
    if len(errors) == 1:
        raise InputError(errors[0].problem, source=errors[0].file, hint=errors[0].hint)
    named = errors[:_ERRORS_NAMED]
    lines = [f"the dataset has {len(errors)} errors"]
    lines += [f"{shorten(error.file, root)}: {error.problem}" for error in named]
    if len(errors) > len(named):
        lines.append(f"and {len(errors) - len(named)} more, which `surefoot check --json` lists")
    hints = dict.fromkeys(error.hint for error in named if error.hint)
    raise InputError("\n  ".join(lines), source=root, hint="\n  ".join(hints) or None)


def shorten(path: Path, root: Path) -> Path:
    return path.relative_to(root) if root in path.parents else path


def first_few(items: Sequence[object], limit: int = 8) -> str:
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"
