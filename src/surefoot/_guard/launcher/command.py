"""Replacing this process with the guarded interpreter."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from surefoot._guard.launcher.arming import DROP_IN_VARIABLE, VARIABLE
from surefoot._guard.settings import Settings
from surefoot.errors import InputError

_STARTUP = str(Path(__file__).parent / "startup")
_SKIP_STARTUP = ("-E", "-I", "-S")  # With these, Python would not read our sitecustomize.


def python_arguments(target: str, arguments: list[str], *, is_module: bool) -> list[str]:
    if is_module:
        return ["-m", target, *arguments]
    if target != "-" and not os.path.lexists(target):
        raise InputError("there is no such script", source=target, hint=_what_was_meant(target))
    return [*(["--"] if target.startswith("-") else []), target, *arguments]


def become_python(
    arguments: list[str], settings: Settings, *, drop_in: bool = False, replaced: Sequence[str] = ()
) -> NoReturn:
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(folder for folder in folders if folder != _STARTUP)]),
        VARIABLE: json.dumps(asdict(settings)),
    }
    if drop_in or replaced:
        environment[DROP_IN_VARIABLE] = ",".join(["1", *replaced])
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *arguments], environment)


def _interpreter_flags() -> list[str]:
    """Those that this interpreter was given. torchrun, for one, adds -u."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.__stderr__, "write_through", False) else []
    return [flag for flag in flags if flag not in _SKIP_STARTUP] + unbuffered


def _what_was_meant(target: str) -> str | None:
    if target == "torchrun":
        return "To start torchrun: surefoot run -m torch.distributed.run ..."
    if target.startswith("python") and shutil.which(target):
        return f"Leave out {target}: surefoot run SCRIPT"
    if not target.endswith(".py") and all(part.isidentifier() for part in target.split(".")):
        return f"To run a module: surefoot run -m {target}"
    return None
