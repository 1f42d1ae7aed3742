"""Average precision of 3D boxes by their IoU, for data that has no benchmark of its own."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from surefoot import ops
from surefoot.metrics.average_precision import Matches, class_curves, match_best
from surefoot.metrics.kitti_overlaps import from_above

_IN_3D = {"ap": 0.5, "ap25": 0.25, "ap70": 0.7}
_FROM_ABOVE = {"ap_bev": 0.5}
_MEANS = {"map": "ap", "ap25": "ap25", "ap70": "ap70", "map_bev": "ap_bev"}


class Found(NamedTuple):
    """One frame's detections, best first. Boxes are `(N, 7)`."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def from_score(self, least: float) -> "Found":
        return Found(*(field[self.scores >= least] for field in self))


def match_frame(
    found: Found, true_boxes: np.ndarray, true_labels: np.ndarray, ignored: np.ndarray, device: torch.device
) -> Matches:
    """Judge a frame's detections in 3D and from above. Overlaps use `device`."""
    same_class, parts = found.labels[:, None] == true_labels, []
    for overlap, thresholds, boxes in (
        (ops.box_iou_3d, _IN_3D, (found.boxes, true_boxes)),
        (ops.box_iou_rotated, _FROM_ABOVE, (from_above(found.boxes), from_above(true_boxes))),
    ):
        ious = overlap(*(torch.from_numpy(each).to(device) for each in boxes)).cpu().numpy() * same_class
        ious = np.pad(ious, ((0, 0), (0, 1)))  # The frame may have no object.
        best = ious.max(1), ious.argmax(1)
        parts.append(
            match_best(found.labels, found.scores, *best, true_labels, ignored, [*thresholds.values()])
        )
    return parts[0]._replace(outcomes=np.concatenate([part.outcomes for part in parts]))


def cuboid_scores(
    matches: Sequence[Matches], classes: Sequence[str]
) -> tuple[dict[str, float], dict[str, dict[str, float | None]]]:
    """The summary and each class's all-point AP, in percent. The means skip a class with no object."""
    per_class = {
        name: {
            key: 100 * curves[row].area() if curves else None for row, key in enumerate(_IN_3D | _FROM_ABOVE)
        }
        for name, curves in zip(classes, class_curves(matches, len(classes)), strict=True)
    }
    summary = {
        mean: fmean(value for row in per_class.values() if (value := row[key]) is not None)
        for mean, key in _MEANS.items()
    }
    return summary, per_class
