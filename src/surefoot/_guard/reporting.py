"""From a finding to an error, a JSON report and a replay file."""

import math
import os
import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from surefoot._guard import report_files
from surefoot._guard.exceptions import GuardError, chain, error_class
from surefoot._guard.finding import Call, Finding
from surefoot._guard.sites import Mark, Site, mark_of
from surefoot._guard.sources import short_name
from surefoot._guard.state import state
from surefoot.errors import InputError

Report = dict[str, Any]


def error_for(
    finding: Finding, mark: Mark, *, call: Call | None = None, culprit: Tensor | None = None
) -> InputError:
    """The error for the caller to raise. Its report is written now, as a framework may catch it and exit.

    A line that has failed before writes nothing, so that a program may catch such errors in a loop.
    """
    error = error_class(finding.caught_as)(
        finding.problem,
        source=finding.op,
        argument=finding.argument,
        value=finding.value,
        position=finding.position,
        allowed=finding.allowed,
        hint=finding.hint,
    )
    error.report, error.call = _describe(finding, mark.resolve(), culprit), call
    error.torch_says = finding.torch_says
    line = (finding.op, error.report["file"], error.report["line"])
    saved = []
    if line not in state.filed:
        state.filed.add(line)
        saved = _file(error.report, call)
    error.message = "\n  ".join([error.report["message"], *saved])
    return error


def report_uncaught(error: BaseException) -> None:
    """Report the fault behind an exception that ends the script or leaves a guard block, if there is one."""
    if isinstance(error, KeyboardInterrupt):
        return  # An import here could make Python forget to end by SIGINT.
    for cause in chain(error):
        if isinstance(cause, GuardError):
            if cause.report is not None:
                cause.report["uncaught"] = True
                cause.message = "\n  ".join([cause.report["message"], *_file(cause.report, cause.call)])
            return
        if finding := _finding_in(cause):
            report = _describe(finding, mark_of(cause.__traceback__).resolve(), None)
            report["uncaught"] = True
            said: list[str] = [] if isinstance(cause, InputError) else [report["message"]]
            note = "\n  ".join([*said, *_file(report, None)])
            if note and note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            return


def _finding_in(error: BaseException) -> Finding | None:
    if isinstance(error, InputError):
        return Finding(
            error.source or "surefoot",
            error.problem,
            argument=error.argument,
            value=error.value,  # type: ignore[arg-type]
            position=error.position,
            allowed=error.allowed,
            hint=error.hint,
        )
    from surefoot._guard.disguises import explain

    return explain(error)


def _describe(finding: Finding, site: Site, culprit: Tensor | None) -> Report:
    origin = None
    notes: list[str] = []
    if state.tracer is not None:
        try:
            origin, notes = state.tracer.origin(finding, culprit), state.tracer.notes()
        except Exception as failure:  # After a real fault the GPU answers nothing.
            notes = [f"the value could not be traced: {_first_line(failure)}"]
    return {
        "format": report_files.FORMAT,
        "version": report_files.VERSION,
        "op": finding.op,
        "kernel": finding.kernel,
        "problem": finding.problem,
        "argument": finding.argument,
        "value": _plain(finding.value),
        "position": _plain(finding.position),
        "allowed": finding.allowed,
        "hint": finding.hint,
        "file": site.file,
        "line": site.line,
        "function": site.function,
        "module": site.module,
        "library": site.library and site.library._asdict(),
        "backward": site.node,
        "rank": site.rank,
        "step": site.step,
        "origin": origin and _plain(origin.as_json()),
        "notes": list(notes),
        "replay": None,
        "uncaught": False,
        "pid": os.getpid(),
        "time": time.time(),
        "message": _message(finding, site, origin.lines() if origin else []),
    }


def _plain(value: object) -> object:
    """A value that JSON can hold. It has no NaN or infinity, so they become "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    with suppress(AttributeError, ValueError, RuntimeError):
        value = value.item()  # type: ignore[attr-defined]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def _message(finding: Finding, site: Site, origin: list[str]) -> str:
    when = [f"at {site}"]
    if site.node:
        when.append(f"in the backward pass ({site.node})")
    if site.rank is not None:
        when.append(f"on rank {site.rank}")
    if site.step:
        when.append(f"after {site.step:,} optimizer step{'s' * (site.step > 1)}")
    lines = [
        f"{finding.op}: {finding.problem}",
        ", ".join(when),
        site.library and f"inside {site.library}",
        finding.hint,
        *origin,
    ]
    return "\n  ".join(line for line in lines if line)


def _file(report: Report, call: Call | None) -> list[str]:
    """Save the replay file and the reports, and say where. No failure here may hide the error itself."""
    asked = {Path(level.report): level.owner for level in state.levels if level.report}
    lines = []
    if call is not None and (asked or any(level.always_replay for level in state.levels)):
        try:
            lines.append(f"to reproduce it: surefoot replay {_save_replay(report, call, asked)}")
        except Exception as failure:
            lines.append(f"the inputs were not saved: {_first_line(failure)}")
    for path, owner in asked.items():
        try:
            report_files.write(report, path, owner)
        except OSError as failure:
            lines.append(f"the report was not written to {path}: {failure.strerror}")
    return lines


def _save_replay(report: Report, call: Call, asked: dict[Path, int]) -> str:
    from surefoot._guard import replay

    if asked:
        path = report_files.replay_beside(report_files.own_path(*[*asked.items()][-1]))
        path.parent.mkdir(parents=True, exist_ok=True)
    else:
        path = report_files.replay_in_cache()
    if state.replayed != (path, report["time"]):
        report["replay"] = None
        replay.save(path, call, report)
        state.replayed = (path, report["time"])
    report["replay"] = str(path)
    return shlex.quote(short_name(str(path)))


def _first_line(failure: Exception) -> str:
    return str(failure).partition("\n")[0] or type(failure).__name__
