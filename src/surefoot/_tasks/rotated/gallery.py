"""The pictures in a run's report."""

from collections.abc import Sequence

import numpy as np

from surefoot._engine.task import Gallery
from surefoot._tasks.annotating import class_colour
from surefoot._tasks.pictures import side_by_side
from surefoot._tasks.rotated.drawing import draw_boxes
from surefoot._tasks.rotated.inference import Inference, outlines
from surefoot.data._rotated.dataset import BoxSample, RotatedDataset

_PICTURES = 6
_PANEL_SIDES = (480, 800)
_LARGEST_VIEW = 1536  # In the network's pixels. More would shrink small objects to specks.


def make_gallery(inference: Inference, dataset: RotatedDataset, split: str) -> Gallery:
    samples = [sample for sample in dataset.split(split) if len(sample.labels)] or dataset.split(split)
    chosen = np.unique(np.linspace(0, len(samples) - 1, _PICTURES).round().astype(int))
    return Gallery(
        [_compare(inference, samples[index], dataset.classes) for index in chosen],
        f"Images of the {split} split: their labels, and the detections that score at least "
        f"{inference.settings.min_drawn_score:g}.",
        [(name, class_colour(label)) for label, name in enumerate(dataset.classes)],
    )


def _compare(inference: Inference, sample: BoxSample, classes: Sequence[str]) -> tuple[str, np.ndarray]:
    side = round(_LARGEST_VIEW / inference.settings.factor)
    left, top = corner = _view_corner(sample, side)
    image = sample.image[top : top + side, left : left + side]
    truth = sample.polygons - corner
    shown = ((truth.max(1) > 0) & (truth.min(1) < side)).all(1)
    found = outlines(inference.detect(image)).from_score(inference.settings.min_drawn_score)
    panel = int(np.clip(max(image.shape), *_PANEL_SIDES))
    picture = side_by_side(
        draw_boxes(image, truth[shown], sample.labels[shown], classes, long_side=panel),
        draw_boxes(image, found.polygons, found.labels, classes, found.scores, long_side=panel),
    )
    return sample.name + (f", from ({left}, {top})" if max(sample.size) > side else ""), picture


def _view_corner(sample: BoxSample, side: int) -> np.ndarray:
    """The (x, y) of a square around the object that is most in the middle of the others."""
    centres = sample.boxes[:, :2] if len(sample.labels) else np.zeros((1, 2))
    middle = centres[np.abs(centres - np.median(centres, axis=0)).sum(1).argmin()]
    return (middle - side / 2).clip(0, np.maximum(np.array(sample.size[::-1]) - side, 0)).astype(int)
