"""Boxes `(x, y, z, dx, dy, dz, yaw)` in the LiDAR frame: z is up, and a box faces along its `dx`."""

from collections.abc import Sequence

import numpy as np

# Around the underside from the front left, then the same around the top.
_CORNERS = np.array([(x, y, z) for z in (-1, 1) for x, y in ((1, 1), (1, -1), (-1, -1), (-1, 1))]) / 2
# The front face comes first.
EDGES = np.array(
    [(0, 1), (1, 5), (5, 4), (4, 0), (1, 2), (2, 3), (3, 0), (5, 6), (6, 7), (7, 4), (2, 6), (3, 7)]
)
_PAIRS_AT_ONCE = 2**26


def corners(boxes: np.ndarray) -> np.ndarray:
    """`(N, 8, 3)`."""
    along, across, up = np.moveaxis(boxes[:, None, 3:6] * _CORNERS, -1, 0)
    cos, sin = np.cos(boxes[:, 6:]), np.sin(boxes[:, 6:])
    return boxes[:, None, :3] + np.stack([along * cos - across * sin, along * sin + across * cos, up], -1)


def footprints(boxes: np.ndarray) -> np.ndarray:
    """`(N, 4, 2)`, seen from above. The first two corners are the front."""
    return corners(boxes)[:, :4, :2]


def wrap(angles: np.ndarray) -> np.ndarray:
    """The same directions, from -pi to pi."""
    return (angles + np.pi) % (2 * np.pi) - np.pi


def within(rows: np.ndarray, point_range: Sequence[float], axes: int = 3) -> np.ndarray:
    """Whether each point, or each box's centre, is in the range along its first `axes`."""
    inside = np.ones(len(rows), bool)
    for axis in range(axes):
        inside &= (rows[:, axis] >= point_range[axis]) & (rows[:, axis] < point_range[axis + 3])
    return inside


def points_of_boxes(points: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    """For each box, the rows of the points in it."""
    import torch  # `surefoot check` does without it for other tasks

    from surefoot.ops import points_in_boxes

    rows: list[np.ndarray] = []
    step = max(1, _PAIRS_AT_ONCE // max(1, len(points)))
    for start in range(0, len(boxes), step):
        inside = points_in_boxes(torch.from_numpy(points), torch.from_numpy(boxes[start : start + step]))
        rows += map(np.flatnonzero, inside.numpy().T)
    return rows
