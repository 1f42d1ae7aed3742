"""mmcv 2.2.0's own `_ext`, cut down to the operators that Surefoot stands in for.

Its dispatchers, argument names and kernels are its own. Only the lists of what to register are filtered.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

from benchmarks.peers.mmcv import CUDA_FAMILIES, DEFAULT_BUILD, including, load_library

_FAMILIES = (
    *CUDA_FAMILIES,
    *("bbox_overlaps", "deform_conv", "diff_iou_rotated", "iou3d", "modulated_deform_conv"),
    *("ms_deform_attn", "roi_align", "sync_bn", "scatter_points", "psamask", "masked_conv2d"),
    *("deform_roi_pool", "rotated_feature_align", "active_rotated_filter", "riroi_align_rotated"),
    *("chamfer_distance", "box_iou_quadri", "nms_quadri", "convex_iou", "min_area_polygons"),
    *("points_in_polygons", "carafe_naive", "carafe"),
)
# Names that several kernel files define.
_CLASHING = "divideUP threadsPerBlock BLOCK_DIM_X BLOCK_DIM_Y Loc2Index EPS cross dis swap1 Jarvis Point"
_POINT_FAMILIES = (
    *("furthest_point_sample", "knn", "ball_query", "three_nn", "three_interpolate"),
    *("gather_points", "group_points", "assign_score_withk"),
)
_STACKED_FAMILIES = ("stack_ball_query", "stack_group_points")
_CPU_FILES = ("cpu/nms.cpp", "cpu/nms_rotated.cpp", "cpu/nms_quadri.cpp", "cpu/points_in_boxes.cpp")


def compiled_operators(source: Path | None, build: Path = DEFAULT_BUILD) -> dict[str, Callable]:
    module = load_library("mmcv_operators", source, build / "operators", _write_binding, _FAMILIES[:1])
    return _functions(module)


def compiled_point_operators(source: Path | None, build: Path = DEFAULT_BUILD) -> ModuleType:
    """Those of PointNet++. Their kernels are one file, so that torch's headers are compiled once."""

    def write_binding(native: Path) -> dict[str, str]:
        kernels = [f"cuda/{family}_cuda.cu" for family in _POINT_FAMILIES[1:] + _STACKED_FAMILIES]
        return _bind(native, [f"{family}.cpp" for family in _POINT_FAMILIES]) | {
            "kernels.cu": including(native, kernels)
        }

    return load_library("mmcv_points", source, build / "points", write_binding, _POINT_FAMILIES[:1])


def compiled_attention(source: Path | None, build: Path = DEFAULT_BUILD) -> ModuleType:
    def write_binding(native: Path) -> dict[str, str]:
        return _bind(native, ["ms_deform_attn.cpp"])

    return load_library("mmcv_attention", source, build / "attention", write_binding, ["ms_deform_attn"])


def compiled_pooling_operators(source: Path | None, build: Path = DEFAULT_BUILD) -> dict[str, Callable]:
    """Those that pool the points in 3D RoIs."""
    families = ("roiaware_pool3d", "roipoint_pool3d")

    def write_binding(native: Path) -> dict[str, str]:
        return _bind(native, [f"{family}.cpp" for family in families])

    return _functions(load_library("mmcv_pooling", source, build / "pooling", write_binding, families))


def _functions(module: ModuleType) -> dict[str, Callable]:
    return {name: function for name, function in vars(module).items() if not name.startswith("_")}


def _write_binding(native: Path) -> dict[str, str]:
    """Kernels share a few files, since compiling torch's headers takes most of the time."""
    parts = _FAMILIES[1:12], _FAMILIES[12:]
    return _bind(native, [*(f"{family}.cpp" for family in _FAMILIES), *_CPU_FILES]) | {
        f"kernels{index}.cu": _joined(native, part) for index, part in enumerate(parts)
    }


def _joined(native: Path, families: Sequence[str]) -> str:
    text = (
        '#include <torch/types.h>\n#include "pytorch_cuda_helper.hpp"\n#include "box_iou_rotated_utils.hpp"\n'
    )
    text += "#include <torch/serialize/tensor.h>\n#include <ATen/cuda/DeviceUtils.cuh>\n"
    for family in families:
        file = next(native.glob(f"pytorch/cuda/{family}_cuda.cu"), native / f"pytorch/cuda/{family}.cu")
        names = _CLASHING.split()
        text += "".join(f"#define {name} {name}_{family}\n" for name in names) + f'#include "{file}"\n'
        text += "".join(f"#undef {name}\n" for name in [*names, "MAXN"])
    return text


def _bind(native: Path, files: list[str]) -> dict[str, str]:
    names = set(re.findall(r"(\w+)\(", "".join((native / "pytorch" / file).read_text() for file in files)))

    exports = re.finditer(
        r'm\.def\(\s*"\w+",\s*&(\w+),.*?;', (native / "pytorch/pybind.cpp").read_text(), re.S
    )
    body = "\n".join(export[0] for export in exports if export[1] in names)
    registrations = re.sub(
        r"REGISTER_DEVICE_IMPL\(\s*(\w+),[^)]*\);?",
        lambda entry: entry[0] if entry[1] in names else "",
        (native / "pytorch/cuda/cudabind.cpp").read_text(),
    )
    return {
        "binding.cpp": f"#include <torch/csrc/utils/pybind.h>\n{including(native, files)}"
        f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{\n{body}\n}}\n",
        "registrations.cpp": f"#ifdef MMCV_WITH_CUDA\n{registrations}\n#endif\n",
    }
