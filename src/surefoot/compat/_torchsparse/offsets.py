"""The order of a kernel's offsets, which is that of its weights."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from surefoot.compat._torchsparse.tensors import SparseTensor, derived, make_ntuple

__all__ = ["KernelRegion", "fapply", "get_kernel_offsets"]


def get_kernel_offsets(size: Any, stride: Any = 1, dilation: Any = 1, device: Any = "cpu") -> Tensor:
    """`(volume, 3)` int32. x runs fastest if the volume is odd, and z if it is even."""
    sides, strides, dilations = (make_ntuple(each, 3) for each in (size, stride, dilation))
    x, y, z = (
        [(tap - (side - 1) // 2) * step * gap for tap in range(side)]
        for side, step, gap in zip(sides, strides, dilations, strict=True)
    )
    offsets = [each[::-1] for each in product(z, y, x)] if prod(sides) % 2 else list(product(x, y, z))
    return torch.tensor(offsets, dtype=torch.int32, device=device)


class KernelRegion:
    def __init__(
        self, kernel_size: Any = 3, tensor_stride: Any = 1, dilation: Any = 1, dim: Sequence[int] = (0, 1, 2)
    ) -> None:
        sides = [side if axis in dim else 1 for axis, side in enumerate(make_ntuple(kernel_size, 3))]
        self.kernel_offset = get_kernel_offsets(sides, tensor_stride, dilation)

    def get_kernel_offset(self) -> Tensor:
        return self.kernel_offset


def fapply(input: SparseTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> SparseTensor:
    return derived(input, fn(input.feats, *args, **kwargs))
