"""Scoring a detector on a split: by KITTI's rules where they apply, and else by 3D IoU."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from surefoot._engine.scores import Scores
from surefoot._tasks.lidar.inference import Inference
from surefoot._tasks.lidar.kitti_scores import objects_counted, score_objects, warn_of_few_objects
from surefoot.data._io.cache import Progress
from surefoot.data._lidar.dataset import OTHER, Frame, LidarDataset
from surefoot.data._report import first_few
from surefoot.errors import InputError
from surefoot.metrics.average_precision import Matches
from surefoot.metrics.cuboids import Found, cuboid_scores, match_frame

T = TypeVar("T")


def has_objects(frames: Sequence[Frame]) -> bool:
    return not all(_ignored(frame).all() for frame in frames)


class Evaluation:
    """The dataset's labels must be numbered as the model's classes are."""

    def __init__(
        self, inference: Inference, dataset: LidarDataset, split: str, warn: Callable[[str], None]
    ) -> None:
        self._inference, self._frames = inference, dataset.split(split)
        if not has_objects(self._frames):
            problem = (
                f"there is nothing to score: {split} has no box of {first_few(dataset.classes)} with points"
            )
            raise InputError(problem, source=dataset.root, hint="Choose another --split.")
        self._labels = [frame.objects for frame in self._frames if frame.objects is not None]
        self._by_kitti = self._uses_kitti_rules(dataset, warn)

    def scores(self, progress: Progress | None = None) -> Scores:
        """Each frame is run once, by one of the ranks."""
        inference = self._inference
        if self._by_kitti:
            results = self._for_each_frame(inference.kitti_results, progress)
            return score_objects(self._labels, results, inference.classes, inference.world.device)
        return Scores(*cuboid_scores(self._for_each_frame(self._match, progress), inference.classes))

    def _uses_kitti_rules(self, dataset: LidarDataset, warn: Callable[[str], None]) -> bool:
        metric = self._inference.settings.metric
        if metric == "kitti" and not self._labels:
            hint = "Its difficulties need KITTI's labels and calibration. Use metric=iou."
            raise InputError("cannot be scored with metric=kitti", source=dataset.root, hint=hint)
        if metric == "iou" or not self._labels:
            return False
        counted = objects_counted(self._labels, dataset.classes)
        if metric == "auto" and not any(counted.values()):
            warn("no label's 2D box is tall and visible enough for KITTI's AP, so scoring is by 3D IoU alone")
            return False
        warn_of_few_objects(counted, warn)
        return True

    def _for_each_frame(self, judge: Callable[[Frame, Found], T], progress: Progress | None) -> list[T]:
        world, judged = self._inference.world, []
        own = world.share(self._frames)
        for frame, _, found in self._inference.detect_all(own):
            judged.append(judge(frame, found))
            if progress:
                progress(len(judged), len(own))
        return world.join_shares(judged)

    def _match(self, frame: Frame, found: Found) -> Matches:
        return match_frame(found, frame.boxes, frame.labels, _ignored(frame), self._inference.world.device)


def _ignored(frame: Frame) -> np.ndarray:
    return (frame.labels == OTHER) | (frame.box_points == 0)
