"""Whether each compiled extension was built for this torch, this Python and these GPUs."""

import os
import re
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

from surefoot._doctor.installed import TORCH_LIBRARY
from surefoot._doctor.problem import Problem
from surefoot._guard import binaries

# Mangled names in torch's C++ namespaces, with their vtables and type information, and its C interface.
_TORCH_SYMBOL = re.compile(r"_Z(T[VISH]|GV)?NK?(3c10|2at|5torch|6caffe2)|(aoti_)?torch_|_?Z?\d*THP")
_CUDA_RUNTIME = re.compile(r"libcudart\b.*\.so\.(\d+)[.\d]*")
_PYTHON_TAG = re.compile(r"\.cpython-(\d)(\d+)[^.]*\.so$")
_REBUILD = "rebuild it with `pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir`"
_REINSTALL = f"Install the release that was made for this torch, or {_REBUILD}."


class InstalledTorch:
    """The libraries in torch's `lib` folder."""

    def __init__(self, folder: Path) -> None:
        self.libraries = {path.name: path for path in folder.glob("*.so*")}

    @cached_property
    def symbols(self) -> set[str]:
        own = (path for name, path in self.libraries.items() if name.startswith(("libtorch", "libc10")))
        return set().union(*map(binaries.defined_symbols, own))

    @cached_property
    def cuda_runtime(self) -> re.Match[str] | None:
        library = self.libraries.get("libc10_cuda.so")
        return _cuda_runtime(library) if library else None


def extension_problems(
    package: str, libraries: Sequence[Path], torch: InstalledTorch, gpus: Mapping[str, tuple[int, int]]
) -> Iterator[Problem]:
    """At most one reason why it cannot be loaded, and one for each kind of GPU that it cannot run on."""
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    tags = {path: tag for path in libraries if (tag := _PYTHON_TAG.search(path.name))}
    foreign = {path: tag for path, tag in tags.items() if tag[0] != suffix}
    if foreign and len(foreign) == len(tags):
        path, tag = next(iter(foreign.items()))
        yield Problem("error", package, f"{path} was built for another Python, {tag[1]}.{tag[2]}", _REINSTALL)
        return
    libraries = [path for path in libraries if path not in foreign]
    own_symbols = set().union(*map(binaries.defined_symbols, libraries))
    problems = [found for path in libraries for found in _loading_problems(package, path, own_symbols, torch)]
    yield from sorted(problems, key=lambda problem: problem.severity != "error")[:1]
    yield from _architecture_problems(package, libraries, gpus)


def _loading_problems(
    package: str, path: Path, own_symbols: set[str], torch: InstalledTorch
) -> Iterator[Problem]:
    for name in filter(TORCH_LIBRARY.fullmatch, binaries.needed_libraries(path)):
        if name not in torch.libraries:
            problem = f"{path} was built for another torch: it needs {name}, which this one lacks"
            yield Problem("error", package, problem, _REINSTALL)
    needed = set(filter(_TORCH_SYMBOL.match, binaries.needed_symbols(path)))
    if missing := sorted(needed - own_symbols - torch.symbols):
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        problem = f"{path} was built for another torch: this one lacks the symbol {missing[0]}{others}"
        yield Problem("error", package, problem, _REINSTALL)
    runtime, torchs = _cuda_runtime(path), torch.cuda_runtime
    if runtime and not (torchs and torchs[0] == runtime[0]):
        if not _loader_finds(runtime[0], path):
            problem = f"{path} was built for CUDA {runtime[1]}: it needs {runtime[0]}, which cannot be found"
            yield Problem("error", package, problem, _REINSTALL)
        elif torchs and torchs[1] != runtime[1]:
            problem = f"{path} was built for CUDA {runtime[1]}, but torch for CUDA {torchs[1]}"
            yield Problem("warning", package, problem, _REINSTALL)


def _architecture_problems(
    package: str, libraries: Sequence[Path], gpus: Mapping[str, tuple[int, int]]
) -> Iterator[Problem]:
    """Some packages hold a library for each architecture, so one misfit among others only warns."""
    built = {path: names for path in libraries if (names := binaries.architectures(path))}
    for gpu, (major, minor) in gpus.items():
        if misfits := [path for path in built if not binaries.runs_on(built[path], (major, minor))]:
            listed = ", ".join(sorted(built[misfits[0]]))
            problem = f"{misfits[0]} was built for {listed}, but {gpu} is sm_{major}{minor}"
            remedy = f"Set TORCH_CUDA_ARCH_LIST={major}.{minor}, and {_REBUILD}."
            yield Problem("error" if len(misfits) == len(built) else "warning", package, problem, remedy)


def _cuda_runtime(path: Path) -> re.Match[str] | None:
    return next(filter(None, map(_CUDA_RUNTIME.fullmatch, binaries.needed_libraries(path))), None)


def _loader_finds(name: str, needed_by: Path) -> bool:
    from_environment = map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    folders = [*binaries.library_folders(needed_by), *from_environment]
    return any(os.access(folder / name, os.R_OK) for folder in folders) or name in _system_libraries()


@cache
def _system_libraries() -> set[str]:
    try:
        listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, errors="replace")
    except OSError:
        return set()
    return set(listing.stdout.split())
