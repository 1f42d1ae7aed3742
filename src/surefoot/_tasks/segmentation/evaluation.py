"""Scoring a segmenter on a split."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from surefoot._engine.scores import Scores
from surefoot._engine.world import World
from surefoot._tasks.prefetch import prefetch
from surefoot._tasks.segmentation.crops import label_tensor
from surefoot._tasks.segmentation.inference import PIXELS_A_BATCH, Inference
from surefoot.data import Sample
from surefoot.data._segmentation.dataset import SegmentationDataset
from surefoot.metrics.segmentation import segmentation_scores

Pair = tuple[np.ndarray, np.ndarray]


def evaluate(
    inference: Inference,
    dataset: SegmentationDataset,
    split: str,
    world: World,
    progress: Callable[[int, int], None] | None = None,
) -> Scores:
    """Each image is scored once, at its own size, by one of the ranks."""
    samples = world.share(dataset.split(split))
    classes = len(dataset.classes)
    matrix = torch.zeros(classes, classes, dtype=torch.int64, device=world.device)
    done = 0
    for group in _groups_of_one_size(prefetch(load, samples, min(world.cores, 8))):
        images, labels = (np.stack(arrays) for arrays in zip(*group, strict=True))
        inference.add_confusion(matrix, torch.from_numpy(images), label_tensor(labels), dataset.ignore_index)
        done += len(group)
        if progress:
            progress(done, len(samples))
    return Scores(*segmentation_scores(world.sum(matrix.cpu()).numpy(), dataset.classes))


def load(sample: Sample) -> Pair:
    sample = sample.replace()
    return sample.image, sample.mask


def _groups_of_one_size(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    group: list[Pair] = []
    for image, labels in pairs:
        if group and (labels.shape != group[0][1].shape or (len(group) + 1) * labels.size > PIXELS_A_BATCH):
            yield group
            group = []
        group.append((image, labels))
    if group:
        yield group
