"""Compiles a recorded launch for a GPU that need not be present."""

from importlib import import_module

import torch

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


def compile_launch(launch, capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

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
    warps, registers = launch.limits
    options = {"num_warps": warps, "maxnreg": registers, "enable_fp_fusion": kernel.fuses_multiply_add}
    source = ASTSource(kernel.jit, signature, constants, aligned)
    return triton.compile(
        source,
        GPUTarget("cuda", capability, 32),
        options,
    )


def in_bfloat16(launch):
    """The interpreter cannot run bfloat16, so that variant is made from the float16 one."""
    return launch._replace(dtypes=tuple(torch.bfloat16 if d == torch.float16 else d for d in launch.dtypes))
