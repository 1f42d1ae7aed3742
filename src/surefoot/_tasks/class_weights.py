"""The setting `class_weights`, for the pixels of images and for the points of clouds."""

from typing import Any

import numpy as np

from surefoot.errors import InputError


def class_weights(settings: Any, counts: np.ndarray) -> list[float] | None:
    """`counts` are of each class in the training labels."""
    if settings.class_weights == "balanced":
        # ENet's weighting: rare classes count more, but within a bound.
        return (1 / np.log(1.1 + counts / counts.sum())).tolist()
    if settings.class_weights is None:
        return None
    if len(settings.class_weights) != len(counts):
        raise InputError(
            f"class_weights has {len(settings.class_weights)} values for {len(counts)} classes",
            argument="class_weights",
            hint="Give one for each class in the order of `surefoot check`, or class_weights=balanced.",
        )
    return [float(weight) for weight in settings.class_weights]
