"""Pyramid pooling (Zhao et al., 2017) that never builds the enlarged maps or their concatenation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.models._segmentation.layers import ConvNorm, averaging_matrix, pool_separably
from surefoot.ops import resize_bilinear

GRIDS = (1, 2, 3, 6)
_PARTS = math.lcm(*GRIDS)


class PyramidPooling(nn.Module):
    """Pool to each grid, project, enlarge, concatenate with the input, then 3x3 convolution and batch norm.

    Enlarging and convolving are both linear. So a pooled cell adds to the output its product with each of the
    nine taps, spread over the map by that cell's bilinear footprint shifted by the tap. That is one thin
    matrix product, and only the input's own channels need a real convolution.

    Args:
        align_corners: How the grids are enlarged.
        input_first: Whether the input's channels come before the pooled ones in the 3x3 weight.
    """

    cell_edges: Tensor

    def __init__(
        self,
        in_channels: int,
        branch_channels: int,
        out_channels: int,
        *,
        align_corners: bool = False,
        input_first: bool = True,
    ) -> None:
        super().__init__()
        self.align_corners, self.input_first = align_corners, input_first
        self.branch_channels = branch_channels
        self.branches = nn.ModuleList(ConvNorm(in_channels, branch_channels, 1) for _ in GRIDS)
        self.merge = ConvNorm(in_channels + len(GRIDS) * branch_channels, out_channels, 3, relu=False)
        cells = [
            (cell * _PARTS // grid, (cell + 1) * _PARTS // grid) for grid in GRIDS for cell in range(grid)
        ]
        self.register_buffer("cell_edges", torch.tensor(cells).T.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        input_weight, branch_weights = self._split_weight(x)
        pooled = pool_separably(x, self._averaging_matrix(height, x), self._averaging_matrix(width, x))
        products = []
        for level, (branch, weight) in enumerate(zip(self.branches, branch_weights, strict=True)):
            grid = slice(sum(GRIDS[:level]), sum(GRIDS[: level + 1]))
            cells = branch(pooled[:, :, grid, grid].contiguous(memory_format=torch.channels_last))
            taps = weight.permute(1, 2, 0, 3).flatten(0, 2)
            products.append(F.linear(cells.flatten(2).mT, taps).unflatten(2, (9, -1)).flatten(1, 2))

        merged = F.conv2d(x, input_weight.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)
        footprints = _footprints(height, width, x, self.align_corners).T.expand(batch, -1, -1)
        merged = torch.baddbmm(merged.flatten(1, 2), footprints, torch.cat(products, dim=1))
        return self.merge.bn(merged.unflatten(1, (height, width)).permute(0, 3, 1, 2))

    def _averaging_matrix(self, length: int, like: Tensor) -> Tensor:
        """``(length, sum(GRIDS))``: each position's weight in each cell of each grid, along one axis."""
        low, high = self.cell_edges * length
        return averaging_matrix(length, low // _PARTS, (high + (_PARTS - 1)) // _PARTS, like)

    def _split_weight(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The 3x3 weight's share for the input and for each branch, as ``(out, 3, 3, in)``."""
        weight = self.merge.conv.weight.permute(0, 2, 3, 1)
        widths = [self.branch_channels] * len(GRIDS)
        if self.input_first:
            own, *branches = weight.split([x.shape[1], *widths], dim=3)
        else:
            *branches, own = weight.split([*widths, x.shape[1]], dim=3)
        return own.contiguous(), branches


def _footprints(height: int, width: int, like: Tensor, align_corners: bool) -> Tensor:
    """``(cells * 9, height * width)``: how much of each enlarged cell each tap sees at each pixel."""
    one_hots = [torch.eye(n * n, dtype=like.dtype, device=like.device).view(1, -1, n, n) for n in GRIDS]
    enlarged = torch.cat(
        [resize_bilinear(one_hot, (height, width), align_corners) for one_hot in one_hots], dim=1
    )
    return F.unfold(enlarged, 3, padding=1)[0]
