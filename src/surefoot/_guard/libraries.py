"""Which loaded libraries are somebody's extension, and whether they were built for this GPU."""

import re
import sys
from functools import cache
from pathlib import Path

from surefoot._guard import binaries
from surefoot._guard.sources import short_name

_MAPS = Path("/proc/self/maps")
# torch and Triton are watched in other ways. The rest only pass CUDA's own interface on.
_PLATFORM_PACKAGES = ("torch", "triton", "cuda", "cupy", "cupy_backends", "jaxlib", "jax_plugins", "numba")
_PLATFORM_FILE = re.compile(
    r"lib(nv(rtc|Jit|idia|Tools|shmem|jpeg)|nccl|npp|cu(da|dart|blas|dnn|fft|file|pti|rand|solver|sparse))"
    r"(Lt|Link|Mg|Ext|w)?[._-]|(cuda_utils|__triton_launcher)\."
)
_TORCH_OR_CUDA = re.compile(r"lib(torch|c10|cuda|cublas|cudnn)")


def loaded() -> list[str]:
    """The paths of this process's shared libraries, where the system tells."""
    try:
        rows = [row.split(maxsplit=5) for row in _MAPS.read_text(errors="surrogateescape").splitlines()]
    except OSError:
        return []
    return sorted({row[5] for row in rows if len(row) == 6 and "x" in row[1] and row[5].startswith("/")})


def located(name: str) -> str:
    """The path of a library that was loaded by a name such as `libfoo.so`."""
    if "/" in name:
        return name
    return next((path for path in loaded() if Path(path).name.startswith(name)), name)


def is_extension(path: str) -> bool:
    """Whether it can write to tensors or launch kernels where torch's dispatcher does not see it."""
    return not _PLATFORM_FILE.match(Path(path).name) and _links_torch_or_cuda(path) and not _is_platform(path)


def misfit(path: str, capability: tuple[int, int]) -> str | None:
    """A sentence, if the library has GPU code and none of it runs on such a GPU."""
    return describe_misfit(short_name(path), _built_for(path), capability)


def describe_misfit(name: str, built_for: set[str], capability: tuple[int, int]) -> str | None:
    if not built_for or binaries.runs_on(built_for, capability):
        return None
    return "{} was built for {}, but this GPU is sm_{}{}".format(
        name, ", ".join(sorted(built_for)), *capability
    )


def rebuild_advice(capability: tuple[int, int]) -> str:
    return "Rebuild it with TORCH_CUDA_ARCH_LIST={0}.{1}, or nvcc -arch=sm_{0}{1}.".format(*capability)


@cache
def _links_torch_or_cuda(path: str) -> bool:
    """nvcc links the CUDA runtime in by default, and then only the GPU code shows it."""
    return any(map(_TORCH_OR_CUDA.match, binaries.needed_libraries(path))) or bool(_built_for(path))


def _is_platform(path: str) -> bool:
    packages = (sys.modules.get(name) for name in _PLATFORM_PACKAGES)
    folders = [Path(folder).resolve() for package in packages for folder in getattr(package, "__path__", ())]
    return any(map(Path(path).resolve().is_relative_to, folders))


_built_for = cache(binaries.architectures)
