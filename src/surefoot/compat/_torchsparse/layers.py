"""`torchsparse.nn`, with its parameters' names and shapes, so that its checkpoints load."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.compat._torchsparse import functional, release
from surefoot.compat._torchsparse.offsets import fapply
from surefoot.compat._torchsparse.tensors import SparseTensor, derived, make_ntuple

__all__ = ["BatchNorm", "Conv3d", "GlobalAvgPool", "GlobalMaxPool", "GroupNorm", "LeakyReLU", "ReLU"]


class Conv3d(nn.Module):
    """`transpose` is 1.1's name for `transposed`."""

    bias: Tensor | None

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any = 3, stride: Any = 1, dilation: Any = 1,
        bias: bool = False, transposed: bool = False, *, transpose: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if transpose is not None:
            release.old_keywords_seen.add("transpose")
        self.in_channels, self.out_channels, self.dilation = in_channels, out_channels, dilation
        self.kernel_size, self.stride = make_ntuple(kernel_size, 3), make_ntuple(stride, 3)
        self.transposed, self.kernel_volume = transposed or bool(transpose), prod(self.kernel_size)
        taps = [self.kernel_volume] if self.kernel_volume > 1 else []
        self.kernel = nn.Parameter(torch.empty(*taps, in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = ((self.out_channels if self.transposed else self.in_channels) * self.kernel_volume) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: SparseTensor) -> SparseTensor:
        geometry = self.stride, self.dilation, self.transposed
        return functional.conv3d(input, self.kernel, self.kernel_size, self.bias, *geometry)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, stride={self.stride}"
        return f"{sizes}, transposed={self.transposed}"


class BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Any) -> Any:
        feats = torch.empty_like(input.feats)
        for rows in functional.samples(input):
            if len(rows):
                feats[rows] = super().forward(input.feats[rows].T[None])[0].T.to(feats.dtype)
        return derived(input, feats)


class ReLU(nn.ReLU):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class GlobalAvgPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return functional.global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return functional.global_max_pool(input)
