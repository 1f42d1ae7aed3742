"""Submanifold, strided and transposed sparse convolution as one module."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, nn

from surefoot._runtime.arguments import bad_argument, check_count
from surefoot._runtime.layout import as_autocast_wants
from surefoot.errors import InputError
from surefoot.ops._coords import triple
from surefoot.ops._sparse_conv import OP, sparse_conv
from surefoot.ops._sparse_conv.maps import UNIT
from surefoot.ops._sparse_conv.plan import Epilogue
from surefoot.structures._sparse import Levels, SparseTensor, on_levels


class SparseConv3d(nn.Module):
    """Dense `conv3d` with a padding of `(kernel_size - 1) // 2`, computed only at the output's voxels.

    With a stride of 1 those are the input's own. With a larger one they are `ops.downsample_coords` of them.
    A transposed convolution undoes the latest stride: it returns to the voxels that were there before, in
    their order, with the values of `conv_transpose3d`. The module follows autocast.

    It takes a `SparseTensor` with `(N, in_channels)` features, and returns one with `(M, out_channels)`.

    Args:
        kernel_size: One for all axes, or one each for x, y and z. So is `stride`.

    Attributes:
        weight: `(volume, in_channels, out_channels)`, with x slowest and z fastest along the volume.

    Example:
        >>> coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 4, 4, 4]], dtype=torch.int32)
        >>> voxels = surefoot.structures.SparseTensor(torch.rand(3, 4), coords)
        >>> coarse = SparseConv3d(4, 16, kernel_size=2, stride=2)(voxels)
        >>> fine = SparseConv3d(16, 8, kernel_size=2, stride=2, transposed=True)(coarse)
        >>> coarse.features.shape, fine.features.shape
        (torch.Size([2, 16]), torch.Size([3, 8]))
    """

    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int | Sequence[int] = 1,
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        check_count(OP, "in_channels", in_channels, 1)
        check_count(OP, "out_channels", out_channels, 1)
        self.in_channels, self.out_channels, self.transposed = in_channels, out_channels, transposed
        self.kernel_size, self.stride = triple(OP, "kernel_size", kernel_size), triple(OP, "stride", stride)
        self.weight = nn.Parameter(torch.empty(prod(self.kernel_size), in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self.weight.shape[0] * self.in_channels) ** -0.5  # That of torch's convolutions.
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, voxels: SparseTensor, *, _epilogue: tuple | None = None) -> SparseTensor:
        if not isinstance(voxels, SparseTensor):
            hint = "Make one with surefoot.structures.SparseTensor(features, coords)."
            raise bad_argument(OP, "the input", type(voxels).__name__, "a SparseTensor", hint)
        features, levels = as_autocast_wants(voxels.features), voxels._levels
        if self.transposed:
            levels = self._finer(levels)
        sites = levels[-1][0]
        if self.kernel_size == self.stride == UNIT and self._fits(features) and not _epilogue:
            features = features @ self.weight[0].to(features.dtype)
        else:
            kernel_map = sites.kernel_map(self.kernel_size, self.stride)
            epilogue = Epilogue(*_epilogue) if _epilogue else None
            features = sparse_conv(features, self.weight, kernel_map, self.transposed, epilogue)
        if self.stride != UNIT and not self.transposed:
            levels = (*levels, (sites.coarser(self.stride), self.stride))
        return on_levels(features if self.bias is None else features + self.bias.to(features.dtype), levels)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, stride={self.stride}"
        return f"{sizes}, bias={self.bias is not None}, transposed={self.transposed}"

    def _fits(self, features: Tensor) -> bool:
        """If not, the general path names the mistake."""
        return features.shape[1] == self.in_channels and features.device == self.weight.device

    def _finer(self, levels: Levels) -> Levels:
        if self.stride == UNIT:
            return levels
        if (latest := levels[-1][1]) != self.stride:
            made = "was never downsampled" if latest == UNIT else f"was last downsampled by {latest}"
            raise InputError(
                f"a transposed stride of {self.stride} has no voxels to return to: its input {made}",
                source=OP,
                argument="stride",
                value=self.stride,
                allowed=str(latest),
                hint="Pair it with a strided convolution, and pass tensors on by with_features in between.",
            )
        return levels[:-1]
