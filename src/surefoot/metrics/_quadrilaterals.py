"""The IoU of quadrilaterals, in float64. Labelled ones are seldom rectangles, and not always convex."""

import numpy as np

from surefoot._runtime.pool import cpu_kernel

_MOST_CORNERS = 24  # Each cut at most doubles a triangle's corners, whatever the rounding.


def best_overlaps(
    polygons: np.ndarray, labels: np.ndarray, others: np.ndarray, other_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `(N, 4, 2)` polygons, its best IoU with one of `others` of its label, and that one's index.

    Equal overlaps go to the lower index. With no overlap, the result is 0 and -1.
    """
    polygons, others = (np.array(one, np.float64, order="C").reshape(-1, 4, 2) for one in (polygons, others))
    extents, other_extents = (np.hstack([one.min(1), one.max(1)]) for one in (polygons, others))
    # With the others sorted by label and left edge, a polygon need only meet a strip of them.
    order = np.lexsort((other_extents[:, 0], other_labels))
    strips = np.zeros((len(polygons), 2), np.int64)
    for label in np.intersect1d(labels, other_labels):
        start, stop = np.searchsorted(other_labels[order], [label, label + 1])
        left, _, right, _ = other_extents[order[start:stop]].T
        own = labels == label
        strips[own, 0] = start + np.searchsorted(np.maximum.accumulate(right), extents[own, 0])
        strips[own, 1] = start + np.searchsorted(left, extents[own, 2])
    iou, index = np.zeros(len(polygons)), np.full(len(polygons), -1, np.int64)
    _search(polygons, extents, strips, others[order], other_extents[order], order, iou, index)
    return iou, index


@cpu_kernel
def _search(
    polygons: np.ndarray,
    extents: np.ndarray,
    strips: np.ndarray,
    others: np.ndarray,
    other_extents: np.ndarray,
    numbers: np.ndarray,
    best: np.ndarray,
    index: np.ndarray,
) -> None:
    scratch = np.empty((2, _MOST_CORNERS, 2))
    for i in range(len(polygons)):
        for j in range(strips[i, 0], strips[i, 1]):
            if extents[i, 1] < other_extents[j, 3] and other_extents[j, 1] < extents[i, 3]:
                iou = _iou(polygons[i], others[j], scratch)
                if iou > best[i] or (iou == best[i] and numbers[j] < index[i]):
                    best[i], index[i] = iou, numbers[j]


@cpu_kernel
def _iou(a: np.ndarray, b: np.ndarray, scratch: np.ndarray) -> float:
    """A quadrilateral is the signed sum of the two triangles from its first corner, convex or not."""
    size_a, size_b, shared = _doubled_area(a, 4), _doubled_area(b, 4), 0.0
    if size_a == 0 or size_b == 0:
        return 0.0
    for i in range(1, 3):
        for j in range(1, 3):
            shared += _shared_by_triangles(a, i, b, j, scratch)
    shared *= np.sign(size_a) * np.sign(size_b)
    return min(shared / (abs(size_a) + abs(size_b) - shared), 1.0) if shared > 0 else 0.0


@cpu_kernel
def _shared_by_triangles(a: np.ndarray, i: int, b: np.ndarray, j: int, scratch: np.ndarray) -> float:
    """Twice the signed area shared by corners 0, i, i + 1 of `a` and 0, j, j + 1 of `b`."""
    turn = np.sign(_side(b, 0, j, b, j + 1))
    corners, spare = scratch[0], scratch[1]
    for axis in range(2):
        corners[0, axis], corners[1, axis], corners[2, axis] = a[0, axis], a[i, axis], a[i + 1, axis]
    count = 3
    for start, end in ((0, j), (j, j + 1), (j + 1, 0)):
        kept = 0
        for here in range(count):
            there = (here + 1) % count
            depth, next_depth = (
                turn * _side(b, start, end, corners, here),
                turn * _side(b, start, end, corners, there),
            )
            if depth >= 0:
                spare[kept, 0], spare[kept, 1] = corners[here, 0], corners[here, 1]
                kept += 1
            if depth * next_depth < 0:
                for axis in range(2):
                    step = corners[there, axis] - corners[here, axis]
                    spare[kept, axis] = corners[here, axis] + step * depth / (depth - next_depth)
                kept += 1
        corners, spare, count = spare, corners, kept
    return turn * _doubled_area(corners, count)


@cpu_kernel
def _doubled_area(corners: np.ndarray, count: int) -> float:
    area = 0.0
    for corner in range(1, count - 1):
        area += _side(corners, 0, corner, corners, corner + 1)
    return area


@cpu_kernel
def _side(line: np.ndarray, start: int, end: int, points: np.ndarray, point: int) -> float:
    """The cross product that says on which side of a line a point lies."""
    x, y = line[start, 0], line[start, 1]
    return (line[end, 0] - x) * (points[point, 1] - y) - (line[end, 1] - y) * (points[point, 0] - x)
