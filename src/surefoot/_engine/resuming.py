"""What may differ between a run and the command that resumes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from surefoot._engine.settings import HARMLESS_TO_CHANGE
from surefoot._engine.task import Task
from surefoot.errors import InputError

_ADVICE = "Resume it as it was started, or start a new run with another --out."


def run_record(task: Task) -> dict[str, Any]:
    """The content of run.json, as it reads back."""
    record = {**task.description(), "samples": len(task.data), "settings": asdict(task.settings)}
    return json.loads(json.dumps(record))


def require_same(run: Path, name: str, before: object, now: object) -> None:
    if before != now:
        problem = f"was started with {name} {_brief(before)}, not {_brief(now)}"
        raise InputError(problem, source=run, argument=name, value=now, hint=_ADVICE)


def changes_on_resume(run: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The changes that alter the result. Those that the checkpoint does not fit are refused."""
    for name in ("options", "classes"):
        require_same(run, name, before[name], now[name])
    require_same(run, "optimizer", before["settings"]["optimizer"], now["settings"]["optimizer"])
    old, new = ({**record["settings"], "training samples": record["samples"]} for record in (before, now))
    return [
        f"{name} from {old[name]} to {value}"
        for name, value in new.items()
        if old.get(name, value) != value and name not in HARMLESS_TO_CHANGE
    ]


def _brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."
