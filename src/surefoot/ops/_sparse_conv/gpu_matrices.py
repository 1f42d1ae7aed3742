"""What the two matrix kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import on_rocm

# Kernels count channels in groups, which tells Triton that rows are aligned without a compile for each width.
GROUP = 8
CHANNELS_A_GROUP = tl.constexpr(GROUP)


def whole_groups(tensor: Tensor, axes: int = 1) -> Tensor:
    """Padded with zeros on its last `axes` axes, if it must be."""
    padding = [each for axis in range(1, axes + 1) for each in (0, -tensor.shape[-axis] % GROUP)]
    return torch.nn.functional.pad(tensor, padding) if any(padding) else tensor


def dot_setup(tensor: Tensor, stages: int) -> dict[str, Any]:
    """Three TF32 products are as exact as one in float32, and much faster. torch's own switch allows one."""
    if on_rocm():  # It has no tf32x3, and its 64 KB of shared memory do not hold five stages.
        return {"STAGES": 2, "PRECISION": "ieee"}
    precision = "ieee"
    if tensor.dtype == torch.float32:
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
    return {"STAGES": stages, "PRECISION": precision}


@triton.jit
def zero_sums(like: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, COLUMNS], tl.float64 if like.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def rows_apart(row: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """Where a row starts. Unsigned, the product of two int32s takes one instruction."""
    return row.to(tl.uint32).to(tl.int64) * groups.to(tl.uint32).to(tl.int64) * CHANNELS_A_GROUP
