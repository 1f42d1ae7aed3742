"""OpenPCDet's own extensions, but PointNet++'s, as one library, so that torch's headers compile once."""

import re
from pathlib import Path
from types import ModuleType

from benchmarks.peers.mmcv import import_library

FAMILIES = ("iou3d_nms", "roiaware_pool3d", "roipoint_pool3d", "bev_pool", "ingroup_inds")
_NAME = "pcdet_kernels"


def compiled(clone: Path, build: Path) -> ModuleType:
    """It has a submodule for each family."""
    if (library := build / f"{_NAME}.so").exists():
        return import_library(library)
    from torch.utils.cpp_extension import load

    folders = [clone.resolve() / "pcdet/ops" / family / "src" for family in FAMILIES]
    return load(
        _NAME,
        [str(file) for file in write_sources(folders, build)],
        extra_cflags=["-O2", "-w"],
        extra_cuda_cflags=["-O3", "-w"],
        extra_include_paths=list(map(str, folders)),
        build_directory=str(build),
    )


def write_sources(folders: list[Path], build: Path) -> list[Path]:
    build.mkdir(parents=True, exist_ok=True)
    binding = "#include <torch/extension.h>\n#include <c10/cuda/CUDAGuard.h>\n"
    files = [build / "binding.cpp"]
    for family, folder in zip(FAMILIES, folders, strict=True):
        for file in sorted(folder.glob("*.cpp")):
            binding += (
                file.read_text().replace("PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)", _bind(family)) + "\n"
            )
        for file in folder.glob("*.cu"):  # One includes torch, and uses none of it.
            files.append(build / file.name)
            files[-1].write_text(re.sub(r"#include <torch/.*", "#include <cstdio>", file.read_text()))
    calls = "".join(f'bind_{family}(m.def_submodule("{family}"));' for family in FAMILIES)
    files[0].write_text(f"{binding}PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{{calls}}}\n")
    return files


def _bind(family: str) -> str:
    return f"void bind_{family}(pybind11::module_ m)"
