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
from surefoot.errors import InputError
from surefoot.models._spec import Count, DatasetStatistics, register_model
from surefoot.models.layers import Anchor3DHead, AnchorGenerator3D, PillarEncoder, SECONDBackbone
from surefoot.models.layers._anchors import KITTI_ANCHORS, Anchor, checked_anchors
from surefoot.models.layers._assigners import check_together
from surefoot.models.layers._heads import Predictions
from surefoot.models.layers._pillars import CANVAS_MULTIPLE, check_counts, pillar_grid
from surefoot.models.layers._postprocessing import check_limits
from surefoot.ops._voxels.clouds import checked_batch
from surefoot.ops._voxels.grid import checked_range
from surefoot.structures import Detections

_NAME = "pointpillars"
_STAGES, _STRIDE = 3, SECONDBackbone.stride
_DEFAULT_ANCHORS = {1: [KITTI_ANCHORS["Car"]], 3: list(KITTI_ANCHORS.values())}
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

    Example:
        >>> model = PointPillars(1, point_range=(0, -4, -3, 8, 4, 1), width=8, depths=(1, 1, 1)).eval()
        >>> model([torch.rand(500, 4) * 4], max_detections=10).boxes.shape
        torch.Size([1, 10, 7])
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
        }
        check_counts(_NAME, **counts, width=width)
        _check_options(depths, momentum)
        classes, grid = _checked_anchors(anchors, num_classes), pillar_grid(_NAME, point_range, pillar_size)
        self.num_classes, self.point_range = num_classes, (*grid.low, *grid.high)
        self.encoder = PillarEncoder(point_range, pillar_size, width, **counts, momentum=momentum)
        widths = [width << stage for stage in range(_STAGES)]
        self.backbone = SECONDBackbone(width, widths, depths, 2 * width, momentum=momentum)
        size = [side // _STRIDE for side in self.encoder.size]
        generator = AnchorGenerator3D(classes, grid.low[:2], _STRIDE * pillar_size, size)
        self.head = Anchor3DHead(self.backbone.out_channels, generator)
        self.options: dict[str, Any] = {
            "anchors": [list(anchor) for anchor in classes],
            "point_range": list(self.point_range),
            "pillar_size": pillar_size,
            **counts,
            "width": width,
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
        """Find the objects or, given the ground truth, compute the losses.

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
            with torch.no_grad():
                return self.head.detect(
                    self._predict(points),
                    score_threshold=score_threshold,
                    nms_threshold=nms_threshold,
                    max_detections=max_detections,
                    candidates=candidates,
                )
        # Checked first: outside `deferred_checks`, a check after the network would wait for it.
        targets = self.head._checked(_NAME, len(points), boxes, labels)
        return self.head._losses(self._predict(points), *targets)

    def _predict(self, points: Tensor) -> Predictions:
        return self.head(self.backbone(self.encoder(points)))


def _check_options(depths: Sequence[int], momentum: float) -> None:
    if len(depths) != _STAGES:
        raise bad_argument(_NAME, "depths", repr(depths), f"{_STAGES} counts, such as (3, 5, 5)")
    for stage, depth in enumerate(depths):
        check_count(_NAME, f"depths[{stage}]", depth, 0)
    if not 0 < momentum <= 1:
        raise bad_argument(_NAME, "momentum", momentum, "above 0 and at most 1")


def _checked_anchors(rows: Sequence[Sequence[float]] | None, num_classes: int) -> list[Anchor]:
    hint = "Pass anchors=[(dx, dy, dz, z), ...]: each class's mean size, and the height of its centre."
    if rows is None and num_classes not in _DEFAULT_ANCHORS:
        problem = f"there are default anchors for 1 or 3 of KITTI's classes, but none for {num_classes}"
        raise InputError(problem, source=_NAME, argument="anchors", hint=hint)
    rows = _DEFAULT_ANCHORS[num_classes] if rows is None else rows
    if len(rows) != num_classes:
        raise bad_argument(_NAME, "anchors", f"{len(rows)} long", f"{num_classes} long, a row a class", hint)
    return checked_anchors(_NAME, rows)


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
        bounds = _whole_cells(bounds, pillar * CANVAS_MULTIPLE)
    if small := [name for name, mean in means.items() if min(mean[:2]) < _STRIDE * pillar]:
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
