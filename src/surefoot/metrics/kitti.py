"""KITTI's average precision for objects, by the rules of its own evaluator."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from surefoot.metrics.kitti_curves import Contest, curves
from surefoot.metrics.kitti_overlaps import Boxes, Pairs, from_above, overlapping

BENCHMARK_CLASSES = ("Car", "Pedestrian", "Cyclist")
_VEHICLES = ("Car", "Van", "Truck", "Tram")
_VEHICLE_IOU, _OTHER_IOU = 0.7, 0.5
_LOOKALIKES = {"Car": "Van", "Pedestrian": "Person_sitting"}

# From a measure ("3d", "bev", "2d" or "aos") and a sampling ("r40" or "r11") to each difficulty's percentage.
ClassScores = dict[str, dict[str, list[float | None]]]


class Difficulty(NamedTuple):
    least_height: int
    most_occlusion: int
    most_truncation: float


DIFFICULTIES = {
    "easy": Difficulty(40, 0, 0.15),
    "moderate": Difficulty(25, 1, 0.3),
    "hard": Difficulty(25, 2, 0.5),
}


class Objects(NamedTuple):
    """The labels or the detections of all frames, frame after frame, and in each in the order of its file.

    Attributes:
        image_boxes: Left, top, right and bottom.
        cuboids: `(N, 7)`, in any frame whose third axis is vertical. Unknown sides are 0.
    """

    frames: np.ndarray
    names: np.ndarray
    truncation: np.ndarray
    occlusion: np.ndarray
    alpha: np.ndarray
    image_boxes: np.ndarray
    cuboids: np.ndarray
    scores: np.ndarray

    @property
    def heights(self) -> np.ndarray:
        return self.image_boxes[:, 3] - self.image_boxes[:, 1]

    def within(self, difficulty: Difficulty) -> np.ndarray:
        visible = (self.occlusion <= difficulty.most_occlusion) & (self.heights > difficulty.least_height)
        return visible & (self.truncation <= difficulty.most_truncation)

    def boxes(self, measure: str, rows: np.ndarray | slice = slice(None)) -> Boxes:
        boxes = self.image_boxes if measure == "2d" else self.cuboids
        return Boxes(self.frames[rows], (from_above(boxes) if measure == "bev" else boxes)[rows])


def _least_iou(name: str) -> float:
    return _VEHICLE_IOU if name in _VEHICLES else _OTHER_IOU


def kitti_curves(
    labels: Objects, results: Objects, classes: Sequence[str], device: torch.device
) -> dict[str, dict[str, np.ndarray]]:
    """For each class and measure, `(3, 41)` precisions by difficulty and recall. Overlaps use `device`."""
    found: dict[str, dict[str, np.ndarray]] = {name: {} for name in classes}
    unlabelled = labels.names == "DontCare"
    for measure in ("3d", "bev", "2d"):
        detections = results.boxes(measure)
        pairs = overlapping(labels.boxes(measure), detections, _OTHER_IOU, "iou", device)
        covers = overlapping(labels.boxes(measure, unlabelled), detections, _OTHER_IOU, "iof", device)
        for name in classes:
            rows = [curves(_contest(labels, results, name, each, pairs, covers)) for each in DIFFICULTIES]
            found[name][measure], similarity = np.stack(rows, 1)
            if measure == "2d":
                found[name]["aos"] = similarity
    return found


def kitti_scores(
    labels: Objects, results: Objects, classes: Sequence[str], device: torch.device
) -> dict[str, ClassScores]:
    """AP in percent. It is None for a measure that the results lack the fields for."""
    return {
        name: {
            measure: _sampled(curve, _can_measure(results, name, measure)) for measure, curve in own.items()
        }
        for name, own in kitti_curves(labels, results, classes, device).items()
    }


def _contest(
    labels: Objects, results: Objects, name: str, level: str, pairs: Pairs, covers: Pairs
) -> Contest:
    difficulty = DIFFICULTIES[level]
    own_objects, own_detections = labels.names == name, results.names == name
    eligible = own_objects | (labels.names == _LOOKALIKES.get(name, name))
    # The official evaluator lets a small detection of any class stand in for an object.
    small = np.abs(results.heights) < difficulty.least_height
    close = pairs.overlaps > _least_iou(name)
    pairs = pairs.select(close & eligible[pairs.objects] & (own_detections | small)[pairs.detections])
    excused = np.zeros(len(small), bool)
    excused[covers.detections[covers.overlaps > _least_iou(name)]] = True
    return Contest(
        pairs,
        agreement=(1 + np.cos(labels.alpha[pairs.objects] - results.alpha[pairs.detections])) / 2,
        frames=labels.frames,
        objects_count=own_objects & labels.within(difficulty),
        scores=results.scores,
        detections_count=own_detections & ~small,
        excused=excused,
    )


def _can_measure(results: Objects, name: str, measure: str) -> bool:
    """Files mark what they leave out: with -1 for a corner or a side, and with -10 for alpha."""
    own = results.names == name
    if measure in ("2d", "aos"):
        given = results.heights[own] != 0
    else:
        given = (results.cuboids[own, 3 : 5 if measure == "bev" else 6] > 0).all(1)
    return bool(given.any() or not own.any()) and not (measure == "aos" and (results.alpha[own] == -10).any())


def _sampled(curve: np.ndarray, defined: bool) -> dict[str, list[float | None]]:
    samplings = {"r40": curve[:, 1:], "r11": curve[:, ::4]}
    return {
        key: (100 * points.mean(1)).tolist() if defined else [None] * len(curve)
        for key, points in samplings.items()
    }
