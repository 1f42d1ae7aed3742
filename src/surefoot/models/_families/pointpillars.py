"""PointPillars, and fitting its geometry to a dataset."""

import math
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Ge, Gt, Le
from torch import Tensor, nn

from surefoot._runtime.arguments import bad_argument, check_count, check_devices
from surefoot.models._detection.arguments import check_limits, check_together
from surefoot.models._detection.targets import checked_targets
from surefoot.models._pillars.anchors import KITTI_ANCHORS, Anchors, checked_anchors
from surefoot.models._pillars.backbone import LARGEST_STRIDE, STAGES, STRIDE, Backbone
from surefoot.models._pillars.encoder import PillarEncoder
from surefoot.models._pillars.head import Head, Predictions
from surefoot.models._spec import Count, DatasetStatistics, register_model
from surefoot.ops._points_in_boxes.checked import checked_cuboids
from surefoot.ops._voxels.clouds import checked_batch
from surefoot.ops._voxels.grid import Grid, checked_grid, checked_range
from surefoot.structures import Detections

_NAME = "pointpillars"
_MOST_CELLS = 8192 * 8192
_KITTI_RANGE, _KITTI_PILLAR = (0, -39.68, -3, 69.12, 39.68, 1), 0.16
_KITTI_PILLARS, _OTHER_PILLARS, _LEAST_EVAL_PILLARS = 16_000, 64_000, 40_000
_MOMENTUM = 0.01
_PILLARS_ACROSS_AN_OBJECT = 3.75  # As across KITTI's narrowest anchor.
_USUAL_CANVAS_SIDE = 512

_Depth = Annotated[int, Ge(0)]


class PointPillars(nn.Module):
    """Lang et al., 2019: `(x, y, z, dx, dy, dz, yaw)` boxes from point clouds. The defaults are for KITTI.

    Args:
        num_classes: Without the background.
        anchors: A row for each class: its usual `(dx, dy, dz)`, the `z` of its centre, and optionally the
            IoUs from which an anchor is positive and below which it is negative. One class defaults to
            KITTI's Car, and three to its Pedestrian, Cyclist and Car.
        point_range: `(x_min, y_min, z_min, x_max, y_max, z_max)`. Points outside it are dropped.
        pillar_size: A pillar's side. Anchors are two pillars apart.
        point_width: How many values a point has, starting with `x, y, z`.
        max_points: A pillar keeps this many of its first points.
        max_pillars: A cloud keeps this many of its first pillars in training.
        max_eval_pillars: And this many in eval mode.
        width: Channels of a pillar and of the first stage. Each further stage doubles them.
        depths: How many convolutions follow the strided one in each of the three stages.
        momentum: Of the batch norms' running statistics.

    Attributes:
        options: JSON-able arguments with which `create_model` rebuilds this architecture.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        anchors: Sequence[Sequence[float]] | None = None,
        point_range: tuple[float, float, float, float, float, float] = _KITTI_RANGE,
        pillar_size: Annotated[float, Gt(0)] = _KITTI_PILLAR,
        point_width: Annotated[int, Ge(3)] = 4,
        max_points: Count = 32,
        max_pillars: Count = _KITTI_PILLARS,
        max_eval_pillars: Count = _LEAST_EVAL_PILLARS,
        width: Count = 64,
        depths: tuple[_Depth, _Depth, _Depth] = (3, 5, 5),
        momentum: Annotated[float, Gt(0), Le(1)] = _MOMENTUM,
    ) -> None:
        super().__init__()
        counts = {
            "point_width": point_width,
            "max_points": max_points,
            "max_pillars": max_pillars,
            "max_eval_pillars": max_eval_pillars,
            "width": width,
        }
        _check_options(counts, depths, momentum)
        classes, grid = checked_anchors(_NAME, anchors, num_classes), _pillar_grid(point_range, pillar_size)
        columns, rows = (side + -side % LARGEST_STRIDE for side in grid.shape[:2])
        self.num_classes, self.point_range = num_classes, (*grid.low, *grid.high)
        self.encoder = PillarEncoder(grid, (rows, columns), point_width, max_points, width, momentum)
        self.backbone = Backbone(width, depths, momentum)
        placed = Anchors(classes, grid.low[:2], STRIDE * pillar_size, (columns // STRIDE, rows // STRIDE))
        self.head = Head(self.backbone.channels, placed)
        self.options: dict[str, Any] = {
            "anchors": [list(anchor) for anchor in classes],
            "point_range": list(self.point_range),
            "pillar_size": pillar_size,
            **counts,
            "depths": [int(depth) for depth in depths],
            "momentum": momentum,
        }

    def forward(
        self,
        points: Tensor | Sequence[Tensor],
        boxes: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        score_threshold: float = 0.1,
        nms_threshold: float = 0.01,
        max_detections: int | None = 50,
        candidates: int = 100,
    ) -> dict[str, Tensor] | Detections:
        """Find the objects or, given the true ones, compute the losses.

        Args:
            points: `(B, P, point_width)` padded with NaN, or a list of `(P, point_width)` clouds.
            boxes: `(B, G, 7)`, with `z` at the centre.
            labels: `(B, G)` classes, with -1 in the rows that are padding.
            score_threshold: Detections score more than this.
            nms_threshold: Detections of one class have no more IoU than this, seen from above.
            max_detections: For a cloud. None sets no limit.
            candidates: How many of a cloud's best anchors go into NMS. An object takes several.

        Returns:
            `Detections`, or the losses: "class", "box", "direction" and their sum, "loss".
        """
        points = checked_batch(_NAME, points, self.options["point_width"])
        check_devices(_NAME, model=self.head.classify.weight, points=points)
        check_together(_NAME, boxes, labels)
        if boxes is None or labels is None:
            check_limits(_NAME, score_threshold, nms_threshold, max_detections)
            check_count(_NAME, "candidates", candidates, 1)
            most = candidates * self.num_classes if max_detections is None else max_detections
            with torch.no_grad():
                return self.head.detect(
                    self._predict(points), candidates, score_threshold, nms_threshold, most
                )
        boxes, labels = checked_targets(_NAME, boxes, labels, len(points), 7, self.num_classes)
        check_devices(_NAME, points=points, boxes=boxes)
        boxes = checked_cuboids(boxes, _NAME)
        losses = self.head.losses(self._predict(points), boxes, labels)
        return {"loss": torch.stack(list(losses.values())).sum(), **losses}

    def _predict(self, points: Tensor) -> Predictions:
        max_pillars = self.options["max_pillars" if self.training else "max_eval_pillars"]
        return self.head(self.backbone(self.encoder(points, max_pillars)))


def _check_options(counts: dict[str, int], depths: Sequence[int], momentum: float) -> None:
    for option, value in counts.items():
        check_count(_NAME, option, value, 3 if option == "point_width" else 1)
    if len(depths) != STAGES:
        raise bad_argument(_NAME, "depths", repr(depths), f"{STAGES} counts, such as (3, 5, 5)")
    for stage, depth in enumerate(depths):
        check_count(_NAME, f"depths[{stage}]", depth, 0)
    if not 0 < momentum <= 1:
        raise bad_argument(_NAME, "momentum", momentum, "above 0 and at most 1")


def _pillar_grid(point_range: Sequence[float], side: float) -> Grid:
    bounds = checked_range(_NAME, point_range)
    if not 0 < side < math.inf:
        raise bad_argument(_NAME, "pillar_size", side, "a length above 0")
    columns, rows = ((bounds[axis + 3] - bounds[axis]) / side for axis in range(2))
    if max(columns, 1) * max(rows, 1) > _MOST_CELLS:
        hint = f"The canvas would be {columns:,.0f} x {rows:,.0f}. Is point_range in the same unit?"
        raise bad_argument(_NAME, "pillar_size", side, f"large enough for {_MOST_CELLS:,} pillars", hint)
    return checked_grid(_NAME, (side, side, bounds[5] - bounds[2]), bounds)


def fit(
    options: dict[str, Any], statistics: DatasetStatistics, *, fit_anchors: Literal["auto"] | bool = "auto"
) -> dict[str, Any]:
    """Fill in what `options` leave open: KITTI's usual values for KITTI, and else the data's own.

    Args:
        fit_anchors: Whether classes with KITTI's names get their mean box as an anchor too. By default they
            do, except on KITTI and when fine-tuning a run of the same classes.
    """
    asked = {name: value for name, value in options.items() if value is not None}
    inherited = statistics.inherited
    own_range = _KITTI_RANGE if statistics.point_range is None else tuple(statistics.point_range)
    is_kitti = own_range == _KITTI_RANGE
    means = {name: _mean_box(statistics, label) for label, name in enumerate(statistics.classes)}

    bounds = asked.get("point_range", own_range)
    checked_range(_NAME, bounds)
    narrowest = math.inf if is_kitti else min(min(mean[:2]) for mean in means.values())
    pillar = asked.get("pillar_size") or inherited.get("pillar_size") or _pillar_size(bounds, narrowest)
    if "point_range" not in asked and not is_kitti:
        bounds = _whole_cells(bounds, pillar * LARGEST_STRIDE)
    if small := [name for name, mean in means.items() if min(mean[:2]) < STRIDE * pillar]:
        warnings.warn(
            f"pillars of {pillar:g} m put anchors further apart than {', '.join(small)} is wide, so "
            "many will be missed. Lower pillar_size, and narrow point_range if memory runs short.",
            stacklevel=2,
        )

    if fit_anchors == "auto" and statistics.same_classes and "anchors" in inherited:
        anchors = inherited["anchors"]  # The head's boxes are relative to them.
    else:
        usual = KITTI_ANCHORS if (is_kitti if fit_anchors == "auto" else not fit_anchors) else {}
        anchors = [list(usual.get(name, mean)) for name, mean in means.items()]
    max_pillars = asked.get("max_pillars", _KITTI_PILLARS if is_kitti else _OTHER_PILLARS)
    return {
        "anchors": anchors,
        "point_range": bounds,
        "pillar_size": pillar,
        "max_pillars": max_pillars,
        "max_eval_pillars": max(max_pillars, _LEAST_EVAL_PILLARS),
        "momentum": _MOMENTUM,  # A fine-tuned run's may have been raised to suit its own length.
    } | asked


def _mean_box(statistics: DatasetStatistics, label: int) -> list[float]:
    """The mean dx, dy, dz and z of a class, or of all boxes if it has none."""
    own = statistics.labels == label
    boxes = statistics.boxes[own] if own.any() else statistics.boxes
    if not len(boxes):
        return list(KITTI_ANCHORS["Car"][:4])
    return [float(f"{value:.4g}") for value in boxes[:, [3, 4, 5, 2]].astype(np.float64).mean(0)]


def _pillar_size(bounds: Sequence[float], narrowest: float) -> float:
    """Fine enough for the narrowest class, unless that makes the canvas much larger than KITTI's."""
    fine = min(_KITTI_PILLAR, narrowest / _PILLARS_ACROSS_AN_OBJECT)
    coarse = math.sqrt((bounds[3] - bounds[0]) * (bounds[4] - bounds[1])) / _USUAL_CANVAS_SIDE
    return float(f"{max(fine, coarse):.2g}")


def _whole_cells(bounds: Sequence[float], cell: float) -> tuple[float, ...]:
    """Widened to what the canvas would be padded to anyway."""
    low, high = np.reshape(bounds, (2, 3))
    spare = -(high - low) % cell * (1, 1, 0)
    start = (low - spare / 2).round(2)
    return tuple(np.concatenate([start, start + high - low + spare]).round(4).tolist())


register_model(
    _NAME,
    PointPillars,
    task="lidar",
    fit=fit,
    class_layers=r"head\.",
    architecture=("max_points", "width", "depths"),
    cuda_graph=True,
)
