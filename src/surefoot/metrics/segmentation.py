"""Segmentation scores from a confusion matrix."""

from collections.abc import Sequence

import numpy as np

from surefoot.errors import InputError


def segmentation_scores(
    confusion: np.ndarray, classes: Sequence[str]
) -> tuple[dict[str, float], dict[str, dict[str, float | None]]]:
    """Return the summary and each class's scores, in percent. Rows of `confusion` are the true classes.

    An undefined score is None and is left out of its mean: accuracy for a class with no true pixels, and IoU
    if it was never predicted either. A repeated class name gets its index, as in "wall (7)".
    """
    if confusion.shape != (len(classes), len(classes)):
        raise InputError(
            f"a confusion matrix of shape {confusion.shape} does not fit {len(classes)} classes",
            argument="confusion",
            value=confusion.shape,
            allowed=f"shape {(len(classes), len(classes))}",
        )
    correct = confusion.diagonal()
    labelled = confusion.sum(axis=1)
    if not labelled.any():
        raise InputError(
            "there is nothing to score: no pixel has a label",
            hint="Check that the split has masks, and that they hold more than the ignored value.",
        )
    iou = _percentages(correct, labelled + confusion.sum(axis=0) - correct)
    accuracy = _percentages(correct, labelled)
    summary = {
        "miou": _mean_of_defined(iou),
        "pixel_accuracy": 100 * int(correct.sum()) / int(labelled.sum()),
        "mean_accuracy": _mean_of_defined(accuracy),
    }
    per_class: dict[str, dict[str, float | None]] = {}
    given_names = set(classes)
    for index, name in enumerate(classes):
        key = name
        while key in per_class or (key != name and key in given_names):
            key = f"{key} ({index})"
        per_class[key] = {"iou": iou[index], "accuracy": accuracy[index]}
    return summary, per_class


def _percentages(parts: np.ndarray, wholes: np.ndarray) -> list[float | None]:
    pairs = zip(parts.tolist(), wholes.tolist(), strict=True)
    return [100 * part / whole if whole else None for part, whole in pairs]


def _mean_of_defined(values: Sequence[float | None]) -> float:
    return float(np.mean([value for value in values if value is not None]))
