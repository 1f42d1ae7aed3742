"""Voxel R-CNN's search of the cells around a query, with a warp for each."""

import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import UnfusedKernel
from surefoot.ops._points.gpu_clouds import load_point, squared


def find_in_window(
    queries: Tensor, points: Tensor, cells: Tensor, grid: Tensor, indices: Tensor,
    reach: tuple[int, int, int], radius: float,
) -> None:  # fmt: skip
    sizes = (len(points), indices.shape[1], *grid.shape, radius)
    reaches = dict(zip(("Z", "Y", "X"), reach, strict=True))
    _find_in_window.launch(len(queries), queries, points, cells, grid, indices, *sizes, **reaches, warps=1)


@UnfusedKernel
def _find_in_window(
    queries: tl.tensor, points: tl.tensor, cells: tl.tensor, grid: tl.tensor, indices: tl.tensor,
    total: tl.int32, k: tl.int32, batch: tl.int32, depth: tl.int32, height: tl.int32, width: tl.int32,
    radius: tl.float32, Z: tl.constexpr, Y: tl.constexpr, X: tl.constexpr,
) -> None:  # fmt: skip
    query, lane = tl.program_id(0).to(tl.int64), tl.arange(0, 64)
    x, y, z = load_point(queries, query)
    cell, indices = cells + query * 4, indices + query * k
    cloud, wide, tall = tl.load(cell).to(tl.int64), 2 * X + 1, 2 * Y + 1
    low_z, low_y, low_x = (
        tl.load(cell + 1) - Z,
        tl.load(cell + 2) - Y,
        tl.load(cell + 3) - X,
    )
    size = tl.where((cloud >= 0) & (cloud < batch), wide * tall * (2 * Z + 1), 0)
    first, count, padding = 0, 0, 0
    while (first < size) & (count < k):
        place = first + lane
        at_z, at_y, at_x = low_z + place // (wide * tall), low_y + place // wide % tall, low_x + place % wide
        real = (place < size) & (at_z >= 0) & (at_z < depth) & (at_y >= 0) & (at_y < height)
        real &= (at_x >= 0) & (at_x < width)
        row = tl.load(grid + ((cloud * depth + at_z) * height + at_y) * width + at_x, real, -1)
        real, point = (row >= 0) & (row < total), points + row.to(tl.int64) * 3
        u, v, w = tl.load(point, real, 0.0), tl.load(point + 1, real, 0.0), tl.load(point + 2, real, 0.0)
        real &= squared(u - x, v - y, w - z) <= radius * radius
        slot = count + tl.cumsum(real.to(tl.int32)) - 1
        tl.store(indices + slot, row, real & (slot < k))
        padding += tl.sum(tl.where(real & (slot == 0), row, 0).to(tl.int32))
        count += tl.sum(real.to(tl.int32))
        first += 64
    while count < k:
        tl.store(indices + count + lane, tl.where(count + lane == 0, -1, padding), lane < k - count)
        count += 64
