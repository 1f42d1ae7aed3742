"""spconv, spconv-triton and FlexGEMM, in the place of Surefoot's sparse convolutions."""

from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot.nn import SparseConv3d

PACKAGES = ("spconv", "spconv_triton", "flex_gemm")
_COARSEST_STRIDE = 16


def installed() -> list[str]:
    return [package for package in PACKAGES if find_spec(package)]


def load(package: str, coords: Tensor) -> "Spconv | FlexGemm":
    return FlexGemm() if package == "flex_gemm" else Spconv(package, coords)


def grid_of(coords: Tensor) -> tuple[list[int], int]:
    samples, *sides = (coords.amax(0) + 1).tolist()
    return [side + -side % _COARSEST_STRIDE for side in sides], samples


class Voxels(NamedTuple):
    """The peer's tensor, with the names of ours, and how often it has been halved."""

    tensor: Any
    level: int = 0

    @property
    def features(self) -> Tensor:
        return self.tensor.features

    @property
    def coords(self) -> Tensor:
        return self.tensor.indices

    @property
    def _real(self) -> None:
        """It is never padded."""

    def with_features(self, features: Tensor) -> "Voxels":
        return Voxels(self.tensor.replace_feature(features), self.level)


class Spconv:
    """The peer takes no negative coordinates and must be told the grid, which is found outside the timing."""

    def __init__(self, package: str, coords: Tensor) -> None:
        self._library = import_module(f"{package}.pytorch")
        self._grid = grid_of(coords)

    def voxels(self, features: Tensor, coords: Tensor) -> Voxels:
        return Voxels(self._library.SparseConvTensor(features, coords, *self._grid))

    def like(self, module: nn.Module) -> nn.Module:
        """A copy with the same weights, and every other layer unchanged."""
        return self._swapped(deepcopy(module))

    def _swapped(self, module: nn.Module) -> nn.Module:
        if isinstance(module, SparseConv3d):
            return _Convolution(self._library, module)
        for name, child in module.named_children():
            setattr(module, name, self._swapped(child))
        return module


class _Convolution(nn.Module):
    def __init__(self, library: Any, ours: SparseConv3d) -> None:
        super().__init__()
        sizes = ours.in_channels, ours.out_channels, list(ours.kernel_size)
        self._change = 0 if ours.stride == (1, 1, 1) else -1 if ours.transposed else 1
        if self._change == 0:
            self.theirs = library.SubMConv3d(*sizes, bias=False)
        elif ours.transposed:
            self.theirs = library.SparseInverseConv3d(*sizes, indice_key="", bias=False)
        else:
            self.theirs = library.SparseConv3d(*sizes, list(ours.stride), ours.padding or 0, bias=False)
        self.to(ours.weight.device, ours.weight.dtype)
        with torch.no_grad():
            self.theirs.weight.copy_(ours.weight.permute(2, 0, 1).unflatten(1, ours.kernel_size))

    def forward(self, voxels: Voxels) -> Voxels:
        level = voxels.level + self._change
        # Layers with one key share a kernel map.
        self.theirs.indice_key = f"{min(level, voxels.level)} to {max(level, voxels.level)}"
        return Voxels(self.theirs(voxels.tensor), level)


class _FlexVoxels(NamedTuple):
    features: Tensor
    coords: Tensor
    neighbours: Any = None

    def with_features(self, features: Tensor) -> "_FlexVoxels":
        return self._replace(features=features)


class FlexGemm:
    """Its `dev/all_triton` branch, which has only submanifold convolution."""

    voxels = _FlexVoxels

    def like(self, module: nn.Module) -> nn.Module | None:
        is_submanifold = isinstance(module, SparseConv3d) and module.stride == (1, 1, 1)
        return _FlexConvolution(module) if is_submanifold else None


class _FlexConvolution(nn.Module):
    """The backward passes of its masked algorithms raise, and those of the others need a bias."""

    def __init__(self, ours: Any) -> None:
        super().__init__()
        self._convolve = import_module("flex_gemm").sparse_submanifold_conv
        self.weight = nn.Parameter(ours.weight.permute(2, 0, 1).unflatten(1, ours.kernel_size).contiguous())
        self._bias = self.weight.new_zeros(ours.out_channels)

    def forward(self, voxels: _FlexVoxels) -> _FlexVoxels:
        features, coords, neighbours = voxels
        arguments = features, coords, None, self.weight, self._bias, neighbours
        features, neighbours = self._convolve(*arguments, algorithm="implicit_gemm_splitk")
        return _FlexVoxels(features, coords, neighbours)
