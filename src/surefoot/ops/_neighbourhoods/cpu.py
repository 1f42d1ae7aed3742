"""Principal axes in Numba."""

import math

import numpy as np
from torch import Tensor

from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._neighbourhoods.jacobi import STEPS

_NANOSECONDS_A_POINT = 1000


def find_axes(points: Tensor, members: Tensor, variances: Tensor, axes: Tensor) -> None:
    arguments = (tensor.numpy() for tensor in (points, members, variances, axes))
    parallel_for(_find_axes, len(points), *arguments, nanoseconds_each=_NANOSECONDS_A_POINT)


@cpu_kernel
def _find_axes(
    start: int, stop: int, points: np.ndarray, members: np.ndarray, variances: np.ndarray, axes: np.ndarray
) -> None:
    size = members.shape[1]
    for point in range(start, stop):
        sx = sy = sz = xx = yy = zz = xy = yz = zx = 0.0
        for member in members[point]:
            x = points[member, 0] - points[point, 0]
            y = points[member, 1] - points[point, 1]
            z = points[member, 2] - points[point, 2]
            sx, sy, sz = sx + x, sy + y, sz + z
            xx, yy, zz, xy, yz, zx = xx + x * x, yy + y * y, zz + z * z, xy + x * y, yz + y * z, zx + z * x
        xx, yy, zz = xx - sx * sx / size, yy - sy * sy / size, zz - sz * sz / size
        xy, yz, zx = xy - sx * sy / size, yz - sy * sz / size, zx - sz * sx / size

        a, b, c = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)
        for _ in range(STEPS):
            gap = (yy - xx) / 2
            divisor = gap + math.copysign(math.sqrt(gap * gap + xy * xy), gap)
            tan = xy / divisor if divisor != 0 else 0.0
            cos = 1 / math.sqrt(1 + tan * tan)
            sin = tan * cos
            xx, yy, zz = yy + tan * xy, zz, xx - tan * xy
            xy, yz, zx = sin * zx + cos * yz, cos * zx - sin * yz, 0.0
            first = (cos * a[0] - sin * b[0], cos * a[1] - sin * b[1], cos * a[2] - sin * b[2])
            a, b, c = (sin * a[0] + cos * b[0], sin * a[1] + cos * b[1], sin * a[2] + cos * b[2]), c, first
        variances[point, 0], variances[point, 1], variances[point, 2] = xx, yy, zz
        for axis in range(3):
            axes[point, 0, axis], axes[point, 1, axis], axes[point, 2, axis] = a[axis], b[axis], c[axis]
