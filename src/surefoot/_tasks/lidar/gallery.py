"""The pictures in a run's report."""

from collections.abc import Sequence

import cv2
import numpy as np

from surefoot._engine.task import Gallery
from surefoot._tasks.annotating import class_colour
from surefoot._tasks.lidar.drawing import LABEL_COLOUR, BirdsEye, draw_on_image
from surefoot._tasks.lidar.inference import Inference
from surefoot.data._lidar.dataset import OTHER, Frame
from surefoot.metrics.cuboids import Found

_PICTURES = 6
_SIDE = 800


def make_gallery(inference: Inference, frames: Sequence[Frame], split: str) -> Gallery:
    frames = [frame for frame in frames if (frame.labels != OTHER).any()] or frames
    chosen = [frames[index] for index in np.unique(np.linspace(0, len(frames) - 1, _PICTURES).astype(int))]
    least = inference.settings.min_drawn_score
    return Gallery(
        [
            (frame.name, _picture(inference, frame, points, found.from_score(least)))
            for frame, points, found in inference.detect_all(chosen)
        ],
        f"Frames of the {split} split: labels in white, and detections that score at least {least:g}.",
        [
            *((name, class_colour(label)) for label, name in enumerate(inference.classes)),
            ("labels", LABEL_COLOUR),
        ],
    )


def _picture(inference: Inference, frame: Frame, points: np.ndarray, found: Found) -> np.ndarray:
    view = BirdsEye(inference.model.point_range, _SIDE)
    above = view.draw(points, found, inference.classes, frame.boxes[frame.labels != OTHER])
    if not (frame.camera and frame.image_file):
        return above
    image = draw_on_image(frame.image, frame.camera, found, inference.classes)
    size = above.shape[1], max(1, round(len(image) * above.shape[1] / image.shape[1]))
    return np.concatenate([cv2.resize(image, size, interpolation=cv2.INTER_AREA), above])
