"""What the two matrix kernels share."""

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


def precision(tensor: Tensor) -> str:
    """Three TF32 products are as exact as one in float32, and much faster. torch's own switch allows one."""
    if tensor.dtype != torch.float32 or on_rocm():  # Triton has no tf32x3 for AMD.
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def stages(wanted: int) -> int:
    """AMD's 64 KB of shared memory hold no deeper pipeline than this."""
    return 2 if on_rocm() else wanted


@triton.jit
def zero_sums(like: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, COLUMNS], tl.float64 if like.dtype.element_ty == tl.float64 else tl.float32)
