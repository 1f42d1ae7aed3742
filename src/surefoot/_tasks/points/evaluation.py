"""Scoring a model on every point of a split."""

from collections.abc import Sequence

import numpy as np
import torch

from surefoot._engine.scores import Scores
from surefoot._tasks.points.inference import Inference, point_labels
from surefoot.data._io.cache import Progress
from surefoot.data._points.clouds import UNLABELLED
from surefoot.data._points.store import Entry
from surefoot.metrics.segmentation import segmentation_scores


def evaluate(
    inference: Inference, entries: Sequence[Entry], classes: Sequence[str], progress: Progress | None = None
) -> Scores:
    """Each scene is labelled once, by one of the ranks. Some point must have a label."""
    own, count = inference.world.share(entries), len(classes)
    confusion = np.zeros(count * count, np.int64)
    for done, entry in enumerate(own, start=1):
        prepared = entry.open()
        truth, found = prepared.voxels.point_labels, point_labels(prepared, inference.voxel_labels(prepared))
        scored = (truth != UNLABELLED) & (found != UNLABELLED)
        confusion += np.bincount(truth[scored].astype(np.int64) * count + found[scored], minlength=count**2)
        if progress:
            progress(done, len(own))
    joined = inference.world.sum(torch.from_numpy(confusion)).numpy().reshape(count, count)
    summary, per_class = segmentation_scores(joined, classes)
    return Scores({name.replace("pixel", "point"): value for name, value in summary.items()}, per_class)
