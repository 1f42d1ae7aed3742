"""Points in boxes in Numba. Each field is an array of its own, so that the inner loops are vectorised."""

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from surefoot._runtime.faults import record_fault
from surefoot._runtime.pool import cpu_kernel, parallel_for

_NANOSECONDS_A_PAIR = 0.4
_POINTS_IN_CACHE = 1024


def mark_inside(points: Tensor, boxes: Tensor, inside: Tensor, real: torch.dtype, record: Tensor) -> None:
    arguments = (_coordinates(points, real), _frames(boxes, real, record), inside.numpy())
    parallel_for(_mark_inside, len(points), *arguments, nanoseconds_each=_NANOSECONDS_A_PAIR * len(boxes))


def find_first(points: Tensor, boxes: Tensor, first: Tensor, real: torch.dtype, record: Tensor) -> None:
    arguments = (_coordinates(points, real), _frames(boxes, real, record), first.numpy())
    parallel_for(_find_first, len(points), *arguments, nanoseconds_each=_NANOSECONDS_A_PAIR * len(boxes))


def fill_batch(
    points: Tensor, boxes: Tensor, result: Tensor, real: torch.dtype, from_bottom: bool, margin: float,
    record: Tensor,
) -> None:  # fmt: skip
    given = boxes.detach().to(real).flatten(0, 1)
    ours = torch.cat([given[:, :3], given[:, 3:6].clamp(min=0), given[:, 6:]], 1)
    frames = _frames(ours, real, record)
    frames[2] += from_bottom * frames[5]
    frames[3:5] = np.nextafter(frames[3:5] + margin, -1)
    frames[0, (given[:, 3:6] < 0).any(1).numpy()] = np.nan
    kernel, count = _mark_inside if result.ndim == 3 else _find_first, boxes.shape[1]
    if not result.is_contiguous():
        kernel, result = _mark_by_box, result.mT
    for sample, (cloud, found) in enumerate(zip(points, result.numpy(), strict=True)):
        arguments = _coordinates(cloud, real), frames[:, sample * count : (sample + 1) * count].copy(), found
        parallel_for(kernel, len(cloud), *arguments, nanoseconds_each=_NANOSECONDS_A_PAIR * count)


def _coordinates(points: Tensor, real: torch.dtype) -> np.ndarray:
    """Rows of x, y and z. 2D points and boxes lie in the plane z = 0."""
    coordinates = points.new_zeros((3, len(points)), dtype=real)
    coordinates[: points.shape[1]] = points.detach()[:, :3].T
    return coordinates.numpy()


def _frames(boxes: Tensor, real: torch.dtype, record: Tensor) -> np.ndarray:
    """Rows of x, y, z, the three half sides, the cosine and the sine. A bad box holds nothing."""
    values = boxes.detach().to(real).numpy()
    axes = values.shape[1] // 2
    bad = ~np.isfinite(values)
    bad[:, axes:-1] |= values[:, axes:-1] < 0
    record_fault(record, bad, values.astype(np.float64).view(np.int64))
    fields = np.where(bad.any(1), np.nan, values.T)
    frames = np.zeros((8, len(values)), values.dtype)
    frames[:axes], frames[3 : 3 + axes] = fields[:axes], fields[axes:-1] / 2
    frames[6], frames[7] = np.cos(fields[-1]), np.sin(fields[-1])
    return frames


@register_jitable(inline="always")
def _holds(frames: np.ndarray, box: int, x: float, y: float, z: float) -> bool:
    x, y, z = x - frames[0, box], y - frames[1, box], z - frames[2, box]
    cos, sin = frames[6, box], frames[7, box]
    along, across = x * cos + y * sin, y * cos - x * sin
    return (abs(along) <= frames[3, box]) & (abs(across) <= frames[4, box]) & (abs(z) <= frames[5, box])


@cpu_kernel
def _mark_inside(start: int, stop: int, points: np.ndarray, frames: np.ndarray, inside: np.ndarray) -> None:
    for point in range(start, stop):
        x, y, z = points[0, point], points[1, point], points[2, point]
        for box in range(frames.shape[1]):
            inside[point, box] = _holds(frames, box, x, y, z)


@cpu_kernel
def _mark_by_box(start: int, stop: int, points: np.ndarray, frames: np.ndarray, inside: np.ndarray) -> None:
    x, y, z = points[0, start:stop], points[1, start:stop], points[2, start:stop]
    for box in range(frames.shape[1]):
        frame, found = frames[:, box : box + 1].copy(), inside[box, start:stop]
        for point in range(stop - start):
            found[point] = _holds(frame, 0, x[point], y[point], z[point])


@cpu_kernel
def _find_first(start: int, stop: int, points: np.ndarray, frames: np.ndarray, first: np.ndarray) -> None:
    for low in range(start, stop, _POINTS_IN_CACHE):
        high = min(low + _POINTS_IN_CACHE, stop)
        x, y, z, found = points[0, low:high], points[1, low:high], points[2, low:high], first[low:high]
        found[:] = -1
        for box in range(frames.shape[1] - 1, -1, -1):  # Backwards, so that the lowest is written last.
            for point in range(high - low):
                found[point] = box if _holds(frames, box, x[point], y[point], z[point]) else found[point]
