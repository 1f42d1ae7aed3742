"""Signs, over a whole dataset, that its labels do not mean what its format says."""

from collections.abc import Iterator

import numpy as np

from surefoot.data._report import Finding
from surefoot.data._rotated.dataset import RotatedDataset

_LEAST_BOXES = 100
_SAME = 0.01  # pixels


def doubts(dataset: RotatedDataset) -> Iterator[Finding]:
    samples = list(dataset._samples())
    polygons = np.concatenate([np.empty((0, 4, 2)), *(sample.polygons for sample in samples)])
    steps = np.abs(polygons - np.roll(polygons, 1, axis=1))
    if len(polygons) >= _LEAST_BOXES and (steps.min(2) <= _SAME).all():
        problem = (
            f"all of its {len(polygons):,} boxes are axis-aligned, so no rotation can be learnt from them"
        )
        yield Finding(
            "warning", dataset._source, problem, "Were they drawn or exported without their angles?"
        )
