"""Compiles a recorded launch for a GPU that need not be present."""

from contextlib import contextmanager
from importlib import import_module

import pytest
import torch

# Backend, threads a warp, and bytes of shared memory that a program may have.
TARGETS = {
    80: ("cuda", 32, 163 * 1024),
    90: ("cuda", 32, 227 * 1024),
    120: ("cuda", 32, 99 * 1024),
    "gfx942": ("hip", 64, 64 * 1024),
}

# Operators that launch only variants of another's kernels. Those are compiled for sm_90 alone.
REPEAT_OTHERS = {"box_iou_3d", "nms_bev", "nms_mask", "nms_upright", "voxelize_padded", "segment_softmax"}

_POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.bool: "*u1",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


@contextmanager
def as_on(target):
    """Makes torch seem built for this target's vendor."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.2" if TARGETS[target][0] == "hip" else None)
        yield


def compile_launch(launch, target):
    """With the launcher's options, and the checks that Triton makes only when it launches."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    kernel = getattr(import_module(launch.module), launch.name)
    constants = dict(zip(kernel.constants, launch.constants, strict=True))
    signature, aligned = {}, {}
    for index, (name, dtype) in enumerate(zip(kernel.pointers, launch.dtypes, strict=True)):
        if dtype is None:
            signature[name], constants[name] = "constexpr", None
        else:
            signature[name], aligned[index,] = _POINTER_TYPES[dtype], [["tt.divisibility", 16]]
    signature |= {
        name: kind.name.replace("uint", "u").replace("int", "i") for name, kind in kernel.scalars.items()
    }
    signature |= dict.fromkeys(kernel.constants, "constexpr")
    backend, threads, shared_bytes = TARGETS[target]
    gpu = GPUTarget(backend, target, threads)
    with as_on(target):
        options = kernel.options(*launch.limits)
    assert set(options) <= set(vars(make_backend(gpu).parse_options({}))), options
    binary = triton.compile(ASTSource(kernel.jit, signature, constants, aligned), gpu, options)
    assert binary.kernel.startswith(b"\x7fELF"), launch
    assert binary.metadata.num_warps * threads <= 1024 and binary.metadata.shared <= shared_bytes, launch
    return binary


def in_bfloat16(launch):
    """The interpreter cannot run bfloat16, so that variant is made from the float16 one."""
    return launch._replace(dtypes=tuple(torch.bfloat16 if d == torch.float16 else d for d in launch.dtypes))
