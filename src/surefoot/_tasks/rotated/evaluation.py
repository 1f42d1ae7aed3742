"""Scoring a detector on a split."""

from collections.abc import Callable

from surefoot._engine.scores import Scores
from surefoot._engine.world import World
from surefoot._tasks.prefetch import prefetch
from surefoot._tasks.rotated.inference import Inference, outlines
from surefoot.data._rotated.dataset import RotatedDataset
from surefoot.metrics.rotated import match_image, rotated_scores


def evaluate(
    inference: Inference,
    dataset: RotatedDataset,
    split: str,
    world: World,
    progress: Callable[[int, int], None] | None = None,
) -> Scores:
    """Each image is scored once and whole, by one of the ranks."""
    samples = world.share(dataset.split(split))
    images = prefetch(lambda sample: sample.image, samples, min(world.cores, 4))
    matches = []
    for sample, image in zip(samples, images, strict=True):
        found = outlines(inference.detect(image))
        matches.append(match_image(*found, sample.polygons, sample.labels, sample.difficult))
        if progress:
            progress(len(matches), len(samples))
    return Scores(*rotated_scores(world.join_shares(matches), dataset.classes))
