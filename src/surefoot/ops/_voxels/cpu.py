"""Voxelizing in Numba. Each cloud is walked once, with a hash table of the cells that it has reached."""

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype
from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._voxels.grid import Grid

_NANOSECONDS_A_POINT = 10
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing spreads neighbouring cells evenly.
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # NumPy has no bfloat16, and a copy needs none.


def group(points: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    clouds, length, _ = points.shape
    values = points.to(arithmetic_dtype(points)).flatten(0, 1).contiguous().numpy()
    bounds, shape = np.array([grid.size, grid.low, grid.high], values.dtype), np.array(grid.shape, np.int64)
    keys, groups = np.empty(len(values), np.int64), np.empty((4, len(values)), np.int32)
    parallel_for(_write_keys, len(keys), values, bounds, shape, keys, nanoseconds_each=_NANOSECONDS_A_POINT)
    bits = (2 * length).bit_length()
    parallel_for(_group, clouds, keys, length, bits, groups, nanoseconds_each=_NANOSECONDS_A_POINT * length)
    return torch.from_numpy(keys), torch.from_numpy(groups)


def fill(
    points: Tensor, grid: Grid, keys: Tensor, groups: Tensor, starts: Tensor | None, most: int,
    voxels: Tensor, cells: Tensor, counts: Tensor, rows: Tensor,
) -> None:  # fmt: skip
    bits = _BITS[points.element_size()]
    first_rows = np.arange(len(points), dtype=np.int64) * most if starts is None else starts.numpy()
    tensors = (points.contiguous().view(bits), keys, groups, voxels.view(bits), cells, counts, rows)
    parallel_for(
        _fill,
        len(keys),
        *(tensor.numpy() for tensor in tensors),
        *(first_rows, most, grid.shape[0], grid.shape[1]),
        nanoseconds_each=_NANOSECONDS_A_POINT,
    )


@cpu_kernel
def _write_keys(
    start: int, stop: int, points: np.ndarray, bounds: np.ndarray, shape: np.ndarray, keys: np.ndarray
) -> None:
    """Clouds have a table each, so these keys leave the cloud out."""
    (size_x, size_y, size_z), (low_x, low_y, low_z), (high_x, high_y, high_z) = (
        bounds[0],
        bounds[1],
        bounds[2],
    )
    across, down, up = shape
    points, keys = points[start:stop], keys[start:stop]  # Numba then knows that no index is negative.
    for point in range(len(keys)):
        x, y, z, key = points[point, 0], points[point, 1], points[point, 2], -1
        if low_x <= x < high_x and low_y <= y < high_y and low_z <= z < high_z:
            key = min(int((z - low_z) / size_z), up - 1) * down + min(int((y - low_y) / size_y), down - 1)
            key = key * across + min(int((x - low_x) / size_x), across - 1)
            for column in range(3, points.shape[1]):
                key = key if np.isfinite(points[point, column]) else -1
        keys[point] = key


@cpu_kernel
def _group(start: int, stop: int, keys: np.ndarray, length: int, bits: int, groups: np.ndarray) -> None:
    firsts, slots, sizes, is_first = groups[0], groups[1], groups[2], groups[3]
    table = np.empty(1 << bits, np.int32)
    for cloud in range(start, stop):
        table[:] = -1
        for point in range(cloud * length, (cloud + 1) * length):
            is_first[point] = 0
            if keys[point] < 0:
                continue
            place = np.int64(np.uint64(keys[point]) * _GOLDEN_RATIO >> np.uint64(64 - bits))
            while table[place] >= 0 and keys[table[place]] != keys[point]:
                place = (place + 1) & (len(table) - 1)
            if table[place] < 0:
                table[place], sizes[point], is_first[point] = point, 0, 1
            first = table[place]
            firsts[point], slots[point] = first, sizes[first]
            sizes[first] += 1


@cpu_kernel
def _fill(
    start: int, stop: int, points: np.ndarray, keys: np.ndarray, groups: np.ndarray,
    voxels: np.ndarray, cells: np.ndarray, counts: np.ndarray, rows: np.ndarray,
    first_rows: np.ndarray, most: int, across: int, down: int,
) -> None:  # fmt: skip
    firsts, slots, sizes, seen = groups[0], groups[1], groups[2], groups[3]
    length, room = points.shape[1], voxels.shape[1] or points.shape[1]
    for cloud in range(start // length, (stop + length - 1) // length):
        base = cloud * length
        earlier = seen[base - 1] if cloud else 0
        for point in range(max(start, base), min(stop, base + length)):
            key, slot = keys[point], slots[point]
            rows[cloud, point - base] = -1
            if key < 0 or slot >= room or seen[firsts[point]] - earlier > most:
                continue
            row = rows[cloud, point - base] = first_rows[cloud] + seen[firsts[point]] - earlier - 1
            if voxels.shape[1]:
                for column in range(points.shape[2]):
                    voxels[row, slot, column] = points[cloud, point - base, column]
            if slot == 0:
                counts[row], cells[row, 0] = min(sizes[point], room), cloud
                cells[row, -3], cells[row, -2] = key % across, key // across % down
                cells[row, -1] = key // across // down
