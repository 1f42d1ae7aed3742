"""The files that `predict` writes for a scan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from surefoot._stored import save_json, writing
from surefoot._tasks.lidar.drawing import BirdsEye, draw_on_image
from surefoot._tasks.lidar.inference import Inference
from surefoot._tasks.pictures import write_picture
from surefoot.data._lidar.dataset import Frame
from surefoot.data._lidar.kitti_files import read_objects, write_objects
from surefoot.errors import InputError
from surefoot.metrics.cuboids import Found

BIRDS_EYE = "birds_eye"
_BIRDS_EYE_SIDE = 1280


class ResultFolder:
    def __init__(self, out: Path, frames: Sequence[Frame], inference: Inference) -> None:
        self._out, self._inference = out, inference
        self._frames = frames
        self._view = BirdsEye(inference.model.point_range, _BIRDS_EYE_SIDE)

    def refuse_other_files(self) -> None:
        """Labels and calibration have the same names as results, so a slip in --out would destroy them."""
        for frame in self._frames:
            if (
                frame.camera
                and (path := self._out / f"{frame.name}.txt").is_file()
                and not _holds_results(path)
            ):
                raise InputError(
                    "is not a result file, and would be replaced", source=path, hint="Use another --out."
                )

    def write(self, frame: Frame, points: np.ndarray, found: Found) -> None:
        inference, classes = self._inference, self._inference.classes
        scores, boxes = (values.astype(float).round(6).tolist() for values in (found.scores, found.boxes))
        objects = [
            {"class": classes[label], "label": label, "score": score, "box": box}
            for label, score, box in zip(found.labels.tolist(), scores, boxes, strict=True)
        ]
        drawn = found.from_score(inference.settings.min_drawn_score)
        with writing(self._out, "detections"):
            record = {"cloud": str(frame.source), "objects": objects}
            save_json(self._path("detections", frame, ".json"), "detections", record)
            if frame.camera:
                write_objects(self._path("", frame, ".txt"), inference.kitti_results(frame, found))
            if inference.settings.pictures:
                write_picture(self._path(BIRDS_EYE, frame, ".png"), self._view.draw(points, drawn, classes))
                if frame.camera and frame.image_file:
                    picture = draw_on_image(frame.image, frame.camera, drawn, classes)
                    write_picture(self._path("camera", frame, ".jpg"), picture)

    def _path(self, folder: str, frame: Frame, suffix: str) -> Path:
        path = self._out / folder / (frame.name + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _holds_results(path: Path) -> bool:
    try:
        objects = read_objects(path)
    except InputError:
        return False
    return objects.scored or not objects
