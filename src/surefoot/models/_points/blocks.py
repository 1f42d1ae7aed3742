"""The layers of the sparse U-Net."""

import torch
from torch import Tensor, nn

from surefoot.nn import SparseConv3d, SyncBatchNorm
from surefoot.structures import SparseTensor


class ConvNormReLU(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel_size: int = 3, stride: int = 1, transposed: bool = False
    ) -> None:
        super().__init__()
        self.conv = SparseConv3d(inputs, outputs, kernel_size, stride, transposed=transposed)
        self.norm = SyncBatchNorm(outputs)

    def forward(self, voxels: SparseTensor, shortcut: Tensor | None = None) -> SparseTensor:
        voxels = self.conv(voxels)
        features = self.norm(voxels.features)
        return voxels.with_features((features if shortcut is None else features + shortcut).relu_())


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = ConvNormReLU(inputs, outputs), ConvNormReLU(outputs, outputs)
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            self.shortcut = nn.Sequential(nn.Linear(inputs, outputs, bias=False), SyncBatchNorm(outputs))

    def forward(self, voxels: SparseTensor) -> SparseTensor:
        return self.second(self.first(voxels), self.shortcut(voxels.features))


def down_stage(inputs: int, outputs: int, depth: int) -> nn.Sequential:
    blocks = (Residual(outputs if block else inputs, outputs) for block in range(depth))
    return nn.Sequential(ConvNormReLU(inputs, inputs, 2, 2), *blocks)


class UpStage(nn.Module):
    def __init__(self, inputs: int, skipped: int, outputs: int) -> None:
        super().__init__()
        self.up = ConvNormReLU(inputs, outputs, 2, 2, transposed=True)
        self.block = Residual(outputs + skipped, outputs)

    def forward(self, voxels: SparseTensor, skipped: Tensor) -> SparseTensor:
        voxels = self.up(voxels)
        return self.block(voxels.with_features(torch.cat([voxels.features, skipped], dim=1)))
