"""From point clouds to bird's-eye feature maps through sparse 3D convolutions, as in SECOND."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._runtime.arguments import bad_argument
from surefoot._runtime.branches import lane, mark
from surefoot._runtime.checks import are_checks_deferred
from surefoot._runtime.layout import arithmetic_dtype, as_autocast_wants
from surefoot.models.layers._blocks import Exact
from surefoot.models.layers._conv_norm import fixed_norm
from surefoot.models.layers._pillars import MOST_CELLS, NORM_EPSILON
from surefoot.nn import BatchNormAct, SparseConv3d
from surefoot.nn._batch_norm_act import norm_act
from surefoot.ops import voxelize_padded
from surefoot.ops._voxels.grid import Grid, checked_grid, checked_range
from surefoot.structures import SparseTensor
from surefoot.structures._sparse import birds_eye, padded_voxels

STRIDE, LAYERS = 8, 40
GRID_MULTIPLE = 2 * STRIDE
_LEAST_LAYERS, _MOST_LAYERS = 24, 1000
_LANES = 3
# Room after each strided layer, for each row before the first. Scans need 0.6 of it at most, and any cloud 8.
_GROWTH, _LEAST_ROOM = (2.5, 2, 1.25, 1), 2**16


def voxel_grid(source: str, point_range: Sequence[float], size: Any) -> Grid:
    """One number is the side along x and y, of voxels in `LAYERS` layers."""
    bounds = checked_range(source, point_range)
    sides = (size, size, (bounds[5] - bounds[2]) / LAYERS) if isinstance(size, Real) else size
    grid = checked_grid(source, sides, bounds)
    if grid.size[0] != grid.size[1]:
        raise bad_argument(source, "voxel_size", size, "the same along x and y")
    if grid.shape[0] * grid.shape[1] > MOST_CELLS * STRIDE or grid.shape[2] > _MOST_LAYERS:
        cells = " x ".join(f"{side:,}" for side in grid.shape)
        hint = f"The grid would be {cells}. Is point_range in the same unit?"
        allowed = f"large enough for {MOST_CELLS * STRIDE:,} columns of {_MOST_LAYERS:,} voxels"
        raise bad_argument(source, "voxel_size", size, allowed, hint)
    return grid


class SparseConvNorm(nn.Module):
    """With a ReLU."""

    def __init__(self, conv: SparseConv3d, norm: BatchNormAct) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm

    def forward(self, voxels: SparseTensor, shortcut: Tensor | None = None) -> SparseTensor:
        # A norm that has been folded into its convolution has a `forward` of its own.
        may_fuse = type(self.conv) is SparseConv3d and "forward" not in vars(self.norm)
        if may_fuse and (norm := fixed_norm(self.conv, self.norm)):
            return self.conv(voxels, _epilogue=(norm, self.norm.eps, shortcut))
        voxels = self.conv(voxels)
        return voxels.with_features(norm_act(self.norm, voxels.features, "relu", shortcut, voxels._real))


def _layer(inputs: int, outputs: int, momentum: float, **options: Any) -> SparseConvNorm:
    return SparseConvNorm(
        SparseConv3d(inputs, outputs, **options), BatchNormAct(outputs, NORM_EPSILON, momentum)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, momentum: float) -> None:
        super().__init__()
        self.first, self.second = (_layer(inputs, outputs, momentum) for _ in range(2))

    def forward(self, voxels: SparseTensor) -> SparseTensor:
        return self.second(self.first(voxels), voxels.features)


class VoxelEncoder(nn.Module):
    """Each voxel's mean point, then four stages of sparse convolutions, whose layers in z become channels.

    Args:
        width: Channels of the first stage.
        residual: CenterPoint's stages, in place of SECOND's.
        absolute: The first layer sees x, y and z as they are, and not within the voxel and the range.
        headroom: Scales the room for the coarser voxels, where their number may not be waited for.

    Attributes:
        size: The map's `(height, width)`, which are even.
    """

    def __init__(
        self, grid: Grid, width: int, *, residual: bool, absolute: bool, momentum: float, headroom: int,
        point_width: int, max_points: int, max_voxels: int, max_eval_voxels: int,
    ) -> None:  # fmt: skip
        super().__init__()
        self.grid, self.absolute, self.max_points = grid, absolute, max_points
        self.max_voxels, self.max_eval_voxels, self.headroom = max_voxels, max_eval_voxels, headroom
        columns, rows = (side + -side % GRID_MULTIPLE for side in grid.shape[:2])
        layers = max(grid.shape[2], _LEAST_LAYERS)
        layers += -(layers - STRIDE) % GRID_MULTIPLE  # With one more, the strided layers leave no voxel out.
        self.spatial_shape, self.size = (layers + 1, rows, columns), (rows // STRIDE, columns // STRIDE)
        self.out_channels = 8 * width * (layers // GRID_MULTIPLE)
        self.low, self.cell_size = Exact(grid.low), Exact(grid.size)

        block, widths = _Residual if residual else _layer, [1, 2, 4, 8 if residual else 4]
        self.stem, blocks = _layer(point_width, width, momentum), list[nn.Module]()
        for stage, channels in enumerate(width * each for each in widths):
            if stage:
                strided = {"stride": 2, "padding": (int(stage < 3), 1, 1), "regular": True}
                blocks.append(_layer(width * widths[stage - 1], channels, momentum, **strided))
            blocks += [block(channels, channels, momentum) for _ in range(2 if stage or residual else 1)]
        upright = {"kernel_size": (3, 1, 1), "stride": (2, 1, 1), "padding": 0, "regular": True}
        self.blocks = nn.Sequential(*blocks, _layer(channels, 8 * width, momentum, **upright))

    def forward(self, points: Tensor) -> Tensor:
        """From `(B, P, point_width)` padded with NaN, to a channels-last `(B, out_channels, *size)` map."""
        weight = self.stem.conv.weight
        # In half precision, a place 100 m away would be rounded by several voxels.
        with torch.autocast(points.device.type, enabled=False):
            voxels = self._voxels(points.to(arithmetic_dtype(weight)))
            ready = self._planned(voxels) if mark(points) else {}
            _wait(ready.pop(self.stem, None))
            voxels = self.stem(voxels.with_features(voxels.features.to(weight.dtype)))
        voxels = voxels.with_features(as_autocast_wants(voxels.features))
        for block in self.blocks:
            _wait(ready.pop(block, None))
            voxels = block(voxels)
        return birds_eye(voxels)

    def _planned(self, voxels: SparseTensor) -> dict[nn.Module, torch.cuda.Event]:
        """In a CUDA graph, kernel maps are made beside each other and the layers. They need no features."""
        sites, ready, seen = voxels._sites, {}, []
        with lane(0):
            for block in (self.stem, *self.blocks):
                conv = next(one for one in block.modules() if isinstance(one, SparseConv3d))
                kernel_map = sites.kernel_map(window := conv._window(voxels), conv.regular)
                sites = sites.reached(window) if conv.regular else sites
                if kernel_map in seen:
                    continue
                seen.append(kernel_map)
                _ = kernel_map.fine.table, kernel_map.coarse.table  # Made here, since lanes share them.
                with lane(1 + len(seen) % _LANES) as stream:
                    kernel_map.plan(False)
                    if torch.is_grad_enabled():
                        kernel_map.plan(True), kernel_map.pairs()
                    ready[block] = stream.record_event()
        return ready

    def _voxels(self, points: Tensor) -> SparseTensor:
        grid, (batch, length, _) = self.grid, points.shape
        most = max(min(length, self.max_voxels if self.training else self.max_eval_voxels), 1)
        slots, cells, counts, _ = voxelize_padded(
            points, grid.size, (*grid.low, *grid.high), self.max_points, most
        )
        features, is_real = slots.sum(1) / counts.clamp(min=1)[:, None], counts > 0
        if not self.absolute:
            xyz = (features[:, :3] - self.low()) / self.cell_size()
            features[:, :2], features[:, 2] = xyz[:, :2] - cells[:, 1:3], xyz[:, 2] * (4 / grid.shape[2]) - 2
        coords = cells.flip(1).roll(1, 1)  # (cloud, z, y, x)
        if not (points.is_cuda and are_checks_deferred()):  # It may wait to learn the sizes.
            return SparseTensor(
                features[is_real], coords[is_real], spatial_shape=self.spatial_shape, batch_size=batch
            )
        if batch > 1:
            order = torch.nonzero_static(is_real, size=len(is_real), fill_value=0)
            features, coords = _rows(features, order), _rows(coords, order)
        real = is_real.sum(0, keepdim=True, dtype=torch.int32)
        rooms = [max(math.ceil(self.headroom * each * len(coords)), _LEAST_ROOM) for each in _GROWTH]
        return padded_voxels(
            features, coords, real, spatial_shape=self.spatial_shape, batch_size=batch, capacities=rooms
        )


def _wait(event: torch.cuda.Event | None) -> None:
    if event is not None:
        torch.cuda.current_stream().wait_event(event)


def _rows(values: Tensor, order: Tensor) -> Tensor:
    """torch's indexing gives each row a block of threads, which is slow for rows this short."""
    return values.take(order * values.shape[1] + torch.arange(values.shape[1], device=values.device))
