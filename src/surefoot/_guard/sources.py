"""Whose code a file holds, and what to call it in a report."""

import sys
import sysconfig
from enum import Enum, auto
from functools import cache
from pathlib import Path

_INSTALLED = ("site-packages", "dist-packages")
_GUARD = Path(__file__).parent


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    SUREFOOT = auto()
    PLUMBING = auto()  # torch, the standard library, the guard and generated code


@cache
def owner_of(filename: str) -> Owner:
    if filename.startswith(("<frozen", "<eval_with_key", "<@beartype", "<decorator-gen")):
        return Owner.PLUMBING
    if filename.startswith("<"):  # python -c, standard input and IPython's terminal
        return Owner.USER
    path = Path(filename)
    if is_guards(filename) or _is_torchs(path):
        return Owner.PLUMBING
    if path.is_relative_to(_GUARD.parent):
        return Owner.SUREFOOT
    if any(folder in path.parts for folder in _INSTALLED):
        return Owner.LIBRARY
    if path.is_relative_to(_folder("stdlib")):
        return Owner.PLUMBING
    is_entry_point = path.parent == _folder("scripts") and not path.suffix
    return Owner.PLUMBING if is_entry_point else Owner.USER


@cache
def is_guards(filename: str) -> bool:
    return Path(filename).is_relative_to(_GUARD)


def full_name(filename: str) -> str:
    """An absolute path, or a notebook cell's name as IPython's tracebacks give it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    if name_cell and (label := name_cell(filename)):
        return " ".join(label)
    return filename if filename.startswith("<") else str(Path(filename).absolute())


def short_name(name: str) -> str:
    """A full name without the working directory, or without the way to an installed package."""
    path = Path(name)
    for parent in path.parents:
        if parent.name in _INSTALLED:
            return str(path.relative_to(parent))
    try:
        return str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):  # It is elsewhere, or the directory is gone.
        return name


def _is_torchs(path: Path) -> bool:
    packages = [getattr(sys.modules.get(name), "__file__", None) for name in ("torch", "triton")]
    is_compiled = any(part.startswith("torchinductor_") for part in path.parts)
    return is_compiled or any(path.is_relative_to(Path(file).parent) for file in packages if file)


def _folder(name: str) -> Path:
    return Path(sysconfig.get_path(name))
