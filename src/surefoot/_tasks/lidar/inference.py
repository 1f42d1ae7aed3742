"""Running a detector on a scan."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np
import torch

from surefoot._engine.precision import autocast
from surefoot._engine.world import World
from surefoot._tasks.lidar.settings import InferenceSettings
from surefoot._tasks.prefetch import prefetch
from surefoot.data._lidar.dataset import Frame
from surefoot.data._lidar.kitti_files import KittiObjects
from surefoot.metrics.cuboids import Found
from surefoot.models import PointPillars


class Inference:
    """The model must be in evaluation mode."""

    def __init__(
        self, model: PointPillars, classes: Sequence[str], settings: InferenceSettings, world: World
    ) -> None:
        self.model, self.classes, self.settings, self.world = model, classes, settings, world
        self.threads = min(world.cores, 4)

    @torch.no_grad()
    def detect(self, points: np.ndarray) -> Found:
        """The objects among `(P, 4)` points."""
        settings, device = self.settings, self.world.device
        with autocast(settings.precision, device):
            padded = self.model(
                torch.tensor(points[None], device=device),
                score_threshold=settings.min_score,
                nms_threshold=settings.nms_iou,
                max_detections=settings.max_detections,
                candidates=settings.candidates,
            )
        return Found(*(field.cpu().numpy() for field in padded.per_sample()[0]))

    def detect_all(self, frames: Sequence[Frame]) -> Iterator[tuple[Frame, np.ndarray, Found]]:
        """Each frame with its points and its objects, reading ahead."""
        for frame, points in zip(frames, prefetch(attrgetter("points"), frames, self.threads), strict=True):
            yield frame, points, self.detect(points)

    def kitti_results(self, frame: Frame, found: Found) -> KittiObjects:
        assert frame.camera
        return frame.camera.to_objects(found.boxes, [self.classes[one] for one in found.labels], found.scores)
