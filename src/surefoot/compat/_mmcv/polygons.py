"""Quadrilaterals as `x1, y1, ..., x4, y4`, and RepPoints' sets of nine points."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, check_devices, check_tensor
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops import _polygons

_PAIRS, _SETS = 2**23, 2**12  # At once.


def box_iou_quadri(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    """`ious` is flat, and comes zeroed."""
    a = _points("box_iou_quadri", "bboxes1", boxes1[..., :8], ious)
    b = _points("box_iou_quadri", "bboxes2", boxes2[..., :8], ious, len(a) if aligned else "M")
    measure = partial(_polygons.rectangle_iou, over_first=bool(mode_flag))
    if aligned:
        ious.copy_(measure(a, b))
    else:
        _fill(ious.view(len(a), len(b)), a, b, measure)


def nms_quadri(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, iou_threshold: float, multi_label: bool
) -> Tensor:
    """As in `nms_rotated`, mmcv takes labels and never compares them."""
    corners = _points("nms_quadri", "dets", dets[:, :8] if multi_label else dets, scores, len(scores))
    order = scores.argsort(descending=True, stable=True)
    return order[_polygons.greedy_survivors(corners[order], iou_threshold)]


def convex_iou(pointsets: Tensor, polygons: Tensor, ious: Tensor) -> None:
    hulls = _polygons.hulls(_points("convex_iou", "pointsets", pointsets, ious, width=18))
    targets = _polygons.with_positive_area(_points("convex_iou", "polygons", polygons, ious))
    _fill(ious, hulls, targets, _polygons.aligned_iou)


def convex_giou(pointsets: Tensor, polygons: Tensor, output: Tensor) -> None:
    """A row of `output` is the gradient, and then the value."""
    points = _points("convex_giou", "pointsets", pointsets, output, width=18)
    targets = _polygons.with_positive_area(_points("convex_giou", "polygons", polygons, output, len(points)))
    for start in range(0, len(points), _SETS):
        rows = slice(start, start + _SETS)
        giou, gradient = _polygons.hull_giou(points[rows], targets[rows])
        output[rows, :-1], output[rows, -1] = gradient.flatten(1), giou


def min_area_polygons(pointsets: Tensor, polygons: Tensor) -> None:
    points = _points("min_area_polygons", "pointsets", pointsets, polygons, width=18)
    polygons.copy_(_polygons.least_rectangles(points).flatten(1))


def points_in_polygons_forward(points: Tensor, polygons: Tensor, output: Tensor) -> None:
    """Whether a ray to the right crosses an odd number of sides. mmcv stops at one that holds the point."""
    check_tensor("points_in_polygons", "points", points, ("P", 2), FLOATS)
    ends = _points("points_in_polygons", "polygons", polygons, points).to(arithmetic_dtype(polygons))
    step = max(_PAIRS // max(len(ends), 1), 1)
    for part, result in zip(points.detach().split(step), output.split(step), strict=True):
        x, y = part[:, :1], part[:, 1:]
        odd, counting = (torch.full_like(result, start, dtype=torch.bool) for start in (False, True))
        for corner in range(4):
            (x1, y1), (x2, y2) = ends[:, corner].T, ends[:, corner - 1].T
            spans, crossing = (y1 < y) != (y2 < y), x1 + (y - y1) * (x2 - x1) / (y2 - y1)
            counting &= ~(spans & (crossing == x) | (x1 == x) & (y1 == y) | (x2 == x) & (y2 == y))
            odd ^= counting & spans & (crossing > x)
        result.copy_(odd)


def chamfer_distance_forward(
    xyz1: Tensor, xyz2: Tensor, dist1: Tensor, dist2: Tensor, idx1: Tensor, idx2: Tensor
) -> None:
    """Squared distances to the nearest point of the other set. Despite the names, points are 2D."""
    check_tensor("chamfer_distance", "xyz1", xyz1, ("B", "N", 2), FLOATS)
    check_tensor("chamfer_distance", "xyz2", xyz2, (len(xyz1), "M", 2), FLOATS)
    check_devices("chamfer_distance", xyz1=xyz1, xyz2=xyz2)
    if xyz1.numel() == 0 or xyz2.numel() == 0:
        return
    a, b = xyz1.detach(), xyz2.detach()  # Rounding in their own type picks the points that mmcv picks.
    for own, other, distances, indices in ((a, b, dist1, idx1), (b, a, dist2, idx2)):
        step = max(2 * _PAIRS // other.numel(), 1)
        for start in range(0, own.shape[1], step):
            rows = slice(start, start + step)
            x, y = (own[:, rows, None, axis] - other[:, None, :, axis] for axis in range(2))
            distances[:, rows], indices[:, rows] = x.square_().add_(y.square_()).min(2)


def chamfer_distance_backward(
    xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor, graddist1: Tensor, graddist2: Tensor,
    gradxyz1: Tensor, gradxyz2: Tensor,
) -> None:  # fmt: skip
    if xyz1.numel() == 0 or xyz2.numel() == 0:
        return
    if idx1.is_floating_point():  # The order up to mmcv 1.6.1.
        idx1, idx2, gradxyz1, gradxyz2 = gradxyz1, gradxyz2, idx1, idx2
    both = (xyz1.detach(), idx1, graddist1, gradxyz1), (xyz2.detach(), idx2, graddist2, gradxyz2)
    for (own, indices, incoming, of_own), (other, _, _, of_other) in (both, both[::-1]):
        nearest = indices.long()[..., None].expand_as(own)
        slope = 2 * incoming[..., None] * (own - other.gather(1, nearest))
        of_own.add_(slope)
        of_other.scatter_add_(1, nearest, -slope.to(of_other.dtype))


def _points(
    op: str, name: str, flat: Tensor, beside: Tensor, rows: int | str = "N", width: int = 8
) -> Tensor:
    check_tensor(op, name, flat, (rows, width), FLOATS)
    check_devices(op, **{"the first argument": beside, name: flat})
    return flat.detach().double().unflatten(1, (-1, 2))


def _fill(ious: Tensor, a: Tensor, b: Tensor, measure: Callable[[Tensor, Tensor], Tensor]) -> None:
    for rows, columns, found in _polygons.overlapping_pairs(a, b, measure):
        ious[rows, columns] = found.to(ious.dtype)
