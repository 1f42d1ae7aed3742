"""Every kernel compiles for AMD's gfx942 and for NVIDIA's sm_120. A compile is slow, so most get one each."""

import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import surefoot
from tests.compat.test_point_packages import check_kernels_of_stand_ins
from tests.guard.test_deferred_kernel import SAMPLES, compare_with_the_cpu
from tests.ops import test_deform_attn as attention
from tests.ops import test_direct as direct
from tests.ops import test_fused_detection as fused
from tests.ops import test_mosaic as mosaic
from tests.ops import test_point_operators as points
from tests.ops import test_pointpillars_kernels as pointpillars
from tests.ops import test_roi_points as roi_points
from tests.ops.specs import SPECS
from tests.ops.specs.sparse import convolution, voxels
from tests.ops.tester import runs
from tests.ops.tester.compiler import REPEAT_OTHERS, as_on, compile_launch
from tests.ops.tester.spec import results

# Samples that launch a kernel which the first does not.
RARER_KERNELS = {
    "batch_norm_act": "a long table",
    "depthwise_conv": "even kernel, padded past its reach",
    "widen_and_normalize": "images",
    "fused_conv": "depthwise",
    "box_iou_rotated": "matrix",
    "segment_reduce": "mean, mixed, with ties",
}


def all_kernels():
    from surefoot._runtime.launch import Kernel

    root = Path(surefoot.__file__).parent
    paths = [path for path in root.rglob("*.py") if re.search(r"(?m)^@\w*Kernel$", path.read_text())]
    modules = [".".join(path.relative_to(root.parent).with_suffix("").parts) for path in paths]
    kernels = [value for module in modules for value in vars(import_module(module)).values()]
    return {(one.function.__module__, one.function.__name__) for one in kernels if isinstance(one, Kernel)}


def launch_every_kernel(target):
    """The results are checked too, since some constants differ between vendors."""
    with as_on(target):
        for op in SPECS.keys() - REPEAT_OTHERS:
            runs.check_sample(op, None)
        for op, sample in RARER_KERNELS.items():
            runs.check_sample(op, sample)
        pointpillars.check_kernels("cpu")
        points.check_large_clouds_kernels("cpu", size=9)
        check_kernels_of_stand_ins("cpu")
        attention.check_sorted_backward("cpu")
        direct.check_kernels("cpu")
        roi_points.check_kernels("cpu")
        mosaic.check_kernel("cpu", crops=1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("surefoot.ops._boxes.gpu_iou._MOST_SMALL_TILES", 0)
            runs.check_sample("box_iou_rotated", "matrix iof")
        fused.check_every_kernel("cpu")
        compare_with_the_cpu("cpu", SAMPLES[:1])


def launch_the_largest_matrices(target):
    with as_on(target):
        call = convolution(voxels(2, 2), 128, 128, (1, 1, 1)).cast(torch.float16)
        results(SPECS["sparse_conv"].function, call)


@pytest.fixture(scope="module", params=["gfx942", 120])
def target(request):
    return request.param


@pytest.fixture(scope="module")
def binaries(target, interpreter):
    launches = sorted(interpreter.run(launch_every_kernel, target), key=repr)
    one_each = {(launch.module, launch.name): launch for launch in launches}
    return {kernel: compile_launch(launch, target) for kernel, launch in one_each.items()}


def test_every_kernel_compiles(binaries):
    assert set(binaries) == all_kernels()


def test_the_largest_matrix_tiles_fit_in_shared_memory(target, interpreter):
    launches = interpreter.run(launch_the_largest_matrices, target)
    products = [launch for launch in launches if launch.name in ("_convolve", "_sum_shares")]
    assert len(products) == 2 and all(compile_launch(launch, target).metadata.shared for launch in products)


def test_nms_reads_verdicts_from_memory_each_time(target, binaries):
    """A plain load may be hoisted out of the loop that waits for a rival, or stay in one chiplet's cache."""
    code = binaries["surefoot.ops._boxes.gpu_nms", "_decide"].asm
    if target == "gfx942":
        assert len(re.findall(r'(atomicrmw|load atomic|store atomic) .*"agent"', code["llir"])) >= 4
    else:
        assert code["ptx"].count("ld.volatile") >= 2
