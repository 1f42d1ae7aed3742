"""From points to a feature for each pillar, on the bird's-eye canvas.

The paper fills every pillar up to `max_points` with zeros, then runs a linear layer, batch norm, ReLU and a
maximum over all those slots, of which about nine in ten are empty. This gives the same numbers from the real
points alone: the norm's statistics follow from the inputs' moments, and all empty slots have one value.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot._runtime.layout import arithmetic_dtype
from surefoot.models._pillars.exact import Exact
from surefoot.nn import SyncBatchNorm
from surefoot.nn._joined_batch import Statistics
from surefoot.ops import Voxels, scatter_pillars
from surefoot.ops._voxels import padded_voxels
from surefoot.ops._voxels.grid import Grid

NORM_EPSILON = 1e-3
_SPARE_ROWS = 256  # Dropped points are pooled into these. In one row, their atomics would queue.


class PillarEncoder(nn.Module):
    def __init__(
        self,
        grid: Grid,
        canvas: tuple[int, int],
        point_width: int,
        max_points: int,
        width: int,
        momentum: float,
    ) -> None:
        super().__init__()
        self.grid, self.canvas, self.max_points = grid, canvas, max_points
        self.linear = nn.Linear(point_width + 6, width, bias=False)
        self.norm = SyncBatchNorm(width, NORM_EPSILON, momentum)
        self.cell_size = Exact(grid.size)
        self.first_centre = Exact([low + side / 2 for low, side in zip(grid.low, grid.size, strict=True)])

    def forward(self, points: Tensor, max_pillars: int) -> Tensor:
        """A channels-last `(B, width, *canvas)` map, from `(B, P, point_width)` points."""
        device, weight = "cuda" if points.is_cuda else "cpu", self.linear.weight
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        points = points.to(arithmetic_dtype(weight))
        most = max(min(max_pillars, points.shape[1], self.grid.cell_count), 1)
        with torch.autocast(device, enabled=False):
            pillars, rows = padded_voxels(points, self.grid, self.max_points, most)
            inputs = self._decorated(points, pillars, rows)
            folded, bias = self._folded(inputs, pillars.counts)
            pooled = self._pooled(F.linear(inputs.flatten(0, 1), folded), rows.flatten(), pillars.counts)
            features = (pooled + bias).relu_().to(dtype)
        return scatter_pillars(features, pillars.cells, self.canvas, len(points))

    def _decorated(self, points: Tensor, pillars: Voxels, rows: Tensor) -> Tensor:
        """A point's offsets from its pillar's centre and mean, and its other values. Zeros if dropped."""
        centres = pillars.cells[:, 1:] * self.cell_size() + self.first_centre()
        means = pillars.voxels[..., :3].sum(1) / pillars.counts.clamp(min=1)[:, None]
        origins = torch.stack([centres.to(means.dtype), means], 1)[rows.clamp(min=0)]
        from_centre, from_mean = (points[..., None, :3] - origins).unbind(2)
        # Where the paper has x, y and z, mmdetection3d's KITTI models repeat the offset from the centre.
        inputs = torch.cat([from_centre, points[..., 3:], from_mean, from_centre], -1)
        return inputs.masked_fill_(rows[..., None] < 0, 0)

    def _folded(self, inputs: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias of the linear layer and its norm in one."""
        norm, real = self.norm, inputs.dtype
        if norm.training or norm.running_mean is None or norm.running_var is None:
            mean, variance = self._batch_statistics(inputs, counts)
        else:
            mean, variance = norm.running_mean, norm.running_var
        scale = norm.weight * (variance.to(real) + norm.eps).rsqrt()
        return self.linear.weight * scale[:, None], norm.bias - mean.to(real) * scale

    def _batch_statistics(self, inputs: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Over every slot of all ranks' real pillars. Inputs have no gradient, so ranks meet only here."""
        inputs, weight = inputs.double(), self.linear.weight.double()
        slots = (counts > 0).sum(0, keepdim=True, dtype=torch.float64) * self.max_points
        sums = torch.cat([slots, inputs.sum((0, 1)), (inputs.mT @ inputs).sum(0).flatten()])
        # Unbound, since torch's convert_sync_batchnorm may have put its own class here.
        if (group := SyncBatchNorm._group_to_join(self.norm)) is not None:
            dist.all_reduce(sums, group=group)
        total, width = sums[:1], inputs.shape[2]
        divisor = total.clamp(min=1)
        first, second = (sums[1:] / divisor).split([width, width * width])
        covariance = second.view(width, width) - first[:, None] * first
        mean, variance = weight @ first, (weight @ covariance * weight).sum(1).clamp(min=0)
        if self.norm.training and self.norm.track_running_stats:
            SyncBatchNorm._track(self.norm, Statistics(mean.detach(), variance.detach(), total, divisor))
        return mean, variance

    def _pooled(self, values: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
        """The maximum over each pillar's slots, of which an empty one holds zeros."""
        spare = len(counts) + torch.arange(len(rows), device=rows.device) % _SPARE_ROWS
        rows = torch.where(rows < 0, spare, rows)[:, None].expand_as(values)
        full = F.pad(counts, (0, _SPARE_ROWS)) == self.max_points
        floor = values.new_zeros(len(full), 1).masked_fill_(full[:, None], -math.inf)
        return floor.expand(-1, values.shape[1]).scatter_reduce(0, rows, values, "amax")[: len(counts)]
