"""`voxelize`, and `make_piece` of a whole cloud, on the device. Shapes are fixed, so a graph can hold them.

They give the numbers that the host does: sums run in its order, and no division becomes a multiplication.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._engine.graphs import bucket
from surefoot._engine.transfers import staging
from surefoot._tasks.voxel_batches import GROUND_PERCENTILE
from surefoot.data._points.features import Features
from surefoot.data._points.labels import UNLABELLED
from surefoot.data._points.voxels import COLUMN_VOXELS, MOST_VOXELS_A_SIDE, Voxels, check_extent
from surefoot.ops._coords import downsample_padded
from surefoot.structures._sparse import SparseTensor, padded_voxels

MOST_POINTS = 2**22  # Each takes about 200 bytes of the device. The host voxelizes larger clouds.

# A key is a column's x and y, then z, then x and y within the column. These are the first three's units.
_UNITS = 2**44, 2**28, 2**8
_NO_KEY = 2**62


def padded_rows(array: np.ndarray, device: torch.device, fill: float = 0) -> Tensor:
    """On the host, with a `bucket` of rows."""
    tensor = staging((bucket(len(array)), *array.shape[1:]), array.dtype, device)
    rows = tensor.numpy()
    rows[: len(array)], rows[len(array) :] = array, fill
    return tensor


class Points(NamedTuple):
    """A cloud of `length` points that waits for the device to voxelize it, as `padded_rows` with NaN."""

    parts: list[Tensor]
    length: int


class Sorted(NamedTuple):
    """The fields of `Voxels` in the padded form, with a row for each point.

    Attributes:
        means: Each voxel's point, and then its attributes.
        facts: In float64: how many voxels there are, the cloud's extent, and its origin.
    """

    means: Tensor
    of_points: Tensor
    keys: Tensor
    real: Tensor
    facts: Tensor

    def counted(self, size: float, source: Path) -> int:
        """It waits for the device."""
        count, extent, *_ = self.facts.tolist()
        check_extent(extent, size, source)
        return int(count)

    def on_host(self, size: float, points: int, count: int) -> Voxels:
        """With no labels."""
        means, keys = self.means[:count].cpu().numpy(), self.keys[:count].cpu().numpy() // _UNITS[1]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        x, y = np.divmod(keys[starts], _UNITS[0] // _UNITS[1])
        return Voxels(
            np.array([size]),
            self.facts[2:].cpu().numpy() if count else np.zeros(3),
            means[:, :3].copy(),
            means[:, 3:].copy(),
            np.full(count, UNLABELLED, np.int16),
            self.of_points[:points].int().cpu().numpy(),
            np.full(points, UNLABELLED, np.int16),
            x * MOST_VOXELS_A_SIDE + y,
            np.append(starts, count),
            np.empty(0, np.int32),
            np.zeros(1, np.int64),
        )


class Voxelizer:
    def __init__(self, size: float, features: Features, device: torch.device) -> None:
        self._size = torch.tensor(size, dtype=torch.float64, device=device)
        units = [[*_UNITS[:2], _UNITS[2] * COLUMN_VOXELS], [COLUMN_VOXELS, 1, _UNITS[2]]]
        self._units, self._normals = torch.tensor(units, device=device), features.place("normals")
        self._scaling = torch.tensor(features.scaling, device=device)

    def sort(self, places: Tensor, attributes: Tensor | None = None) -> Sorted:
        """Without `attributes`, the places are a `Cloud.table`. Its intensity may round otherwise."""
        if attributes is None:
            places, intensity = places[:, :3], places[:, 3:].nan_to_num(0, 0, 0)
            attributes = intensity.abs().log1p_().copysign_(intensity)
        is_finite = (places.abs() < math.inf).all(1, keepdim=True)
        origin = torch.where(is_finite, places, math.inf).amin(0).double()
        places = torch.where(is_finite, places - origin, 0)
        cells = (places / self._size).long()
        keys = (cells // COLUMN_VOXELS * self._units[0] + cells % COLUMN_VOXELS * self._units[1]).sum(1)
        keys, order = torch.where(is_finite[:, 0], keys, _NO_KEY).sort(stable=True)
        # Points that are not finite come last, and count as one more voxel that has none.
        numbers = F.pad((keys[1:] != keys[:-1]).cumsum(0), (1, 0))
        finite = is_finite.sum(0)
        starts = torch.searchsorted(numbers, torch.arange(len(keys) + 1, device=keys.device)).minimum(finite)
        values = torch.cat([places.T, attributes.T])[:, order].T  # A GPU gathers short rows slowly.
        means = torch.segment_reduce(values, "mean", offsets=starts, unsafe=True, initial=0).float()
        of_points = torch.empty_like(order).scatter_(0, order, numbers).masked_fill_(~is_finite[:, 0], -1)
        real = torch.searchsorted(starts, finite, out_int32=True)
        facts = torch.cat([real, places.amax().view(1), origin])
        return Sorted(means, of_points, keys[starts[:-1].clamp(max=len(keys) - 1)], real, facts)

    def piece(
        self, means: Tensor, real: Tensor, origin: Tensor | None = None
    ) -> tuple[SparseTensor, Tensor, Tensor]:
        """The model's input, the row in it of each voxel, and the mean of each scaled attribute.

        Given the voxels' `origin`, the input ends with their coordinates.
        """
        is_padding = torch.arange(len(means), device=means.device) >= real
        points = means[:, :3].double()
        heights = means[:, 2].masked_fill(is_padding, math.inf).sort().values
        rank = (real - 1).double() * (GROUND_PERCENTILE / 100)
        below, above = heights[torch.cat([rank.floor(), rank.ceil()]).long()].double()
        ground = below.lerp(above, rank.frac())
        centre, deviation, low, high = self._scaling
        attributes = ((means[:, 3:] - centre) / deviation).nan_to_num_().clamp_(low, high)
        usual = attributes.masked_fill(is_padding[:, None], 0).sum(0) / real
        if self._normals.stop:
            attributes[:, self._normals] = F.normalize(attributes[:, self._normals].double())
        cells = F.pad((points / self._size).floor_().int(), (1, 0))
        # A mean may round into the next cell.
        coords, real, merged, firsts = downsample_padded(cells, real, 1, 1, 1)
        coordinates = [] if origin is None else [(points + origin).float()]
        inputs = torch.cat([(points[:, 2:] - ground).float(), attributes, *coordinates], 1)
        inputs = F.pad(inputs, (1, 0), value=1)
        inputs = torch.zeros_like(inputs).index_put_((merged,), inputs[firsts])
        return padded_voxels(inputs, coords, real), merged, usual
