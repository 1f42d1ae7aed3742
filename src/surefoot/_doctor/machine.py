"""What compiling kernels and loading data need from the machine."""

import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from surefoot._doctor.problem import Problem
from surefoot._files import cache_folder

SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED_BYTES = 2**30
_PACKAGE = Path(__file__).parents[1]


def triton_problems(*, has_gpu: bool) -> Iterator[Problem]:
    """Triton compiles a little C on first use. Without a GPU nothing here uses it, so these only warn."""
    severity: Literal["error", "warning"] = "error" if has_gpu else "warning"
    chosen = os.environ.get("CC")
    on_windows = sys.platform == "win32"
    is_bundled = on_windows and chosen is None  # triton-windows brings TinyCC.
    if not is_bundled and not any(map(shutil.which, ["gcc", "clang"] if chosen is None else [chosen])):
        missing = (
            "neither gcc nor clang is on PATH" if chosen is None else f"CC is {chosen!r}, which is not one"
        )
        first = "Unset CC" if on_windows else "Install gcc (`apt install gcc`)"
        remedy = f"{first}, or set CC to the path of a C compiler."
        yield Problem(severity, "triton", f"needs a C compiler to run on a GPU, but {missing}", remedy)
    # Debian's own scheme points to /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not (header := Path(sysconfig.get_paths(scheme)["include"], "Python.h")).exists():
        remedy = f"Install Python's headers (`apt install python3.{sys.version_info.minor}-dev`)."
        if on_windows:
            remedy = "Use a full installation of Python, which has the folders include and libs."
        yield Problem(severity, "triton", f"needs {header} to run on a GPU, but it is missing", remedy)
    home = Path(os.environ.get("TRITON_HOME") or _home())
    if not _writable(cache := Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")):
        problem = f"cannot write to its cache {cache}, so it cannot compile for a GPU"
        yield Problem(severity, "triton", problem, "Set TRITON_CACHE_DIR to a folder that you can write to.")


def cache_problems() -> Iterator[Problem]:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    own = Path(os.environ.get("XDG_CACHE_HOME") or _home() / ".cache", "numba")
    remedy = "Set NUMBA_CACHE_DIR to a folder that you can write to."
    if chosen and not _writable(Path(chosen)):
        yield Problem("warning", "numba", f"cannot write to its cache {chosen}", remedy)
    elif not chosen and not _writable(_PACKAGE / "ops" / "__pycache__") and not _writable(own):
        problem = f"can write to neither {_PACKAGE} nor {own}, so each process compiles the CPU kernels again"
        yield Problem("warning", "numba", problem, remedy)
    if not _writable(cache_folder()):
        problem = f"cannot write to its cache {cache_folder()}, so each run checks its dataset again"
        yield Problem("warning", "surefoot", problem, "Set SUREFOOT_CACHE to a folder that you can write to.")


def shared_memory_problems() -> Iterator[Problem]:
    if SHARED_MEMORY.is_dir() and (free := shutil.disk_usage(SHARED_MEMORY).free) < _LEAST_SHARED_BYTES:
        problem = f"has {free / 2**20:.0f} MiB free, and loader workers pass their batches through it"
        remedy = "Start the container with --shm-size=8g or --ipc=host, or train with workers=0."
        yield Problem("warning", str(SHARED_MEMORY), problem, remedy)


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111 (`Path.home` raises for a user without one.)


def _writable(folder: Path) -> bool:
    """Whether it could be made and written to. Permissions alone do not tell, on a full or shared disk."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")
    except OSError:
        return False
    return True
