"""Average precision by PASCAL VOC's rules, for any measure of overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FALSE, _TRUE, _IGNORED = 0, 1, -1


class Matches(NamedTuple):
    """All that scoring needs of one sample.

    Attributes:
        outcomes: `(thresholds, detections)`.
        true_labels: Of the objects that count.
    """

    labels: np.ndarray
    scores: np.ndarray
    outcomes: np.ndarray
    true_labels: np.ndarray


class Curve(NamedTuple):
    """After each true detection: the recall, and the best precision at that recall or a higher one."""

    recall: np.ndarray
    precision: np.ndarray

    def area(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    def sampled(self, recalls: np.ndarray) -> float:
        """The mean precision at `recalls`. One that is never reached counts as 0."""
        return float(np.append(self.precision, 0)[np.searchsorted(self.recall, recalls)].mean())


def match_best(
    labels: np.ndarray,
    scores: np.ndarray,
    best_iou: np.ndarray,
    best_object: np.ndarray,
    true_labels: np.ndarray,
    ignored: np.ndarray,
    thresholds: Sequence[float],
) -> Matches:
    """Judge each detection by `best_object`, the object of its class that it overlaps most.

    It is true if their IoU is over the threshold and no better detection took that object, and counts neither
    way if that object is `ignored`. Of equal scores, the earlier is the better.
    """
    order = np.argsort(-scores, kind="stable")
    outcomes = np.full((len(thresholds), len(scores)), _FALSE, np.int8)
    for row, threshold in zip(outcomes, thresholds, strict=True):
        near = order[best_iou[order] > threshold]
        row[near[np.unique(best_object[near], return_index=True)[1]]] = _TRUE
        row[near[ignored[best_object[near]]]] = _IGNORED
    return Matches(labels, scores, outcomes, true_labels[~ignored])


def class_curves(matches: Sequence[Matches], class_count: int) -> list[list[Curve] | None]:
    """For each class, a curve for each threshold, or None if the class has no object that counts."""
    if not matches:
        return [None] * class_count
    labels, scores, outcomes, true_labels = (np.concatenate(part, -1) for part in zip(*matches, strict=True))
    order = np.lexsort((-scores, labels))
    bounds = np.searchsorted(labels[order], np.arange(class_count + 1))
    return [
        [_curve(row, count) for row in outcomes[:, order[bounds[label] : bounds[label + 1]]]]
        if count
        else None
        for label, count in enumerate(np.bincount(true_labels, minlength=class_count))
    ]


def _curve(outcomes: np.ndarray, objects: int) -> Curve:
    ranks = np.flatnonzero(outcomes[outcomes != _IGNORED] == _TRUE) + 1
    found = np.arange(1, len(ranks) + 1)
    return Curve(found / objects, np.maximum.accumulate((found / ranks)[::-1])[::-1])
