"""DOTA's mAP and AP50:95, by the exact IoU of polygons."""

from collections.abc import Sequence

import numpy as np

from surefoot.errors import InputError
from surefoot.metrics.average_precision import Curve, Matches, class_curves, match_best
from surefoot.metrics.quadrilaterals import best_overlaps

_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
# As the development kit has them: the fourth is just over 0.3, so a recall of exactly 0.3 does not reach it.
_ELEVEN_RECALLS = np.arange(11) * 0.1
_MEANS = {"map": "ap", "map_all_point": "ap_all_point", "ap75": "ap75", "ap50_95": "ap50_95"}


def match_image(
    polygons: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    true_polygons: np.ndarray,
    true_labels: np.ndarray,
    difficult: np.ndarray,
) -> Matches:
    """Judge one image's `(N, 4, 2)` detections against its objects."""
    best = best_overlaps(polygons, labels, true_polygons, true_labels)
    return match_best(labels, scores, *best, true_labels, difficult, _THRESHOLDS)


def rotated_scores(
    matches: Sequence[Matches], classes: Sequence[str]
) -> tuple[dict[str, float], dict[str, dict[str, float | None]]]:
    """Return the summary and each class's scores, in percent.

    A class with no objects but difficult ones has None for its scores, and is left out of the means.
    """
    curves = dict(zip(classes, class_curves(matches, len(classes)), strict=True))
    defined = {name: _class_scores(own) for name, own in curves.items() if own}
    if not defined:
        raise InputError(
            "there is nothing to score: no image has an object that is not marked difficult",
            hint="Check that these are the labels that you meant.",
        )
    summary = {mean: float(np.mean([row[key] for row in defined.values()])) for mean, key in _MEANS.items()}
    return summary, {name: {**dict.fromkeys(_MEANS.values()), **defined.get(name, {})} for name in classes}


def _class_scores(curves: list[Curve]) -> dict[str, float]:
    areas = [100 * curve.area() for curve in curves]
    return {
        "ap": 100 * curves[0].sampled(_ELEVEN_RECALLS),
        "ap_all_point": areas[0],
        "ap75": areas[_THRESHOLDS.index(0.75)],
        "ap50_95": float(np.mean(areas)),
    }
