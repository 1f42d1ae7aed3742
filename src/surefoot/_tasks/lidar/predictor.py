"""A trained LiDAR detector, for `eval` and `predict`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from surefoot._engine.scores import Scores
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._stored import Stored
from surefoot._tasks.arrays import as_points
from surefoot._tasks.lidar.evaluation import Evaluation
from surefoot._tasks.lidar.inference import Inference
from surefoot._tasks.lidar.results import ResultFolder
from surefoot._tasks.lidar.settings import InferenceSettings
from surefoot._tasks.prefetch import prefetch
from surefoot._tasks.trained import trained_model, trained_settings
from surefoot.data._lidar.boxes import within
from surefoot.data._lidar.checking import check
from surefoot.data._lidar.dataset import Frame
from surefoot.data._lidar.inputs import find_frames
from surefoot.data._registry import read_dataset
from surefoot.data._report import first_few
from surefoot.metrics.cuboids import Found
from surefoot.structures import Detections

_ODD_INTENSITY = 10  # Times more or less than in training.


class LidarPredictor:
    noun = "scan"

    def __init__(
        self, stored: Stored, overrides: Mapping[str, object], world: World, terminal: Terminal
    ) -> None:
        header = stored.header
        self._world, self._terminal, self._max_intensity = world, terminal, header["max_intensity"]
        settings = trained_settings(InferenceSettings, stored, overrides)
        model = trained_model(stored, world.device)
        self._inference = Inference(model, tuple(header["classes"]), settings, world)

    def evaluate(self, data: Path, format: str | None, split: str) -> Scores:
        with self._terminal.bar("Checking the dataset") as progress:
            dataset = self._world.main_first(lambda: check(read_dataset(data, "lidar", format), progress))
        report = dataset.report
        report.raise_for_errors()
        self._warn_of_intensity(report.max_intensity)
        dataset = dataset._with_classes(self._inference.classes)
        evaluation = Evaluation(self._inference, dataset, split, self._terminal.warn)
        with self._terminal.bar("Scoring") as progress:
            return evaluation.scores(progress)

    def predict(self, inputs: Sequence[Path], out: Path) -> int:
        frames, bounds = find_frames(inputs), self._inference.model.point_range
        folder, own = ResultFolder(out, frames, self._inference), self._world.share(frames)
        self._world.from_main(folder.refuse_other_files)

        def write(result: tuple[Frame, np.ndarray, Found]) -> tuple[float, bool]:
            folder.write(*result)
            points = result[1]
            return float(points[:, 3].max(initial=0)), bool(within(points, bounds).any())

        seen = []
        with self._terminal.bar("Predicting") as progress:
            for facts in prefetch(write, self._inference.detect_all(own), self._inference.threads):
                seen.append(facts)
                progress(len(seen), len(own))
        intensities, in_range = zip(*self._world.join_shares(seen), strict=True)
        self._warn_of_intensity(max(intensities))
        if empty := [frame.source.name for frame, some in zip(frames, in_range, strict=True) if not some]:
            listed = ", ".join(f"{bound:g}" for bound in bounds)
            self._terminal.warn(
                f"no point is within the model's range of [{listed}] in {first_few(empty, 3)}"
            )
        if bare := [frame.source.name for frame in frames if not frame.camera]:
            self._terminal.say(
                f"The boxes of {first_few(bare, 3)} are in {out / 'detections'}. "
                "KITTI's result files need a calib folder beside a velodyne folder."
            )
        return len(frames)

    def predict_array(self, sample: object) -> Detections:
        points = as_points(sample, (3, 4), "x, y, z and perhaps intensity").astype(np.float32)
        points = np.pad(points, ((0, 0), (0, 4 - points.shape[1])))
        if len(points):
            self._warn_of_intensity(float(np.nan_to_num(points[:, 3], posinf=0).max()))
        boxes, scores, labels = map(torch.from_numpy, self._inference.detect(points))
        return Detections(boxes, scores, labels)

    def _warn_of_intensity(self, most: float) -> None:
        if max(most, self._max_intensity) > _ODD_INTENSITY * min(most, self._max_intensity):
            self._terminal.warn(
                f"intensities reach {most:g} here, but {self._max_intensity:g} in training. "
                "They are used as stored, so give them the same scale."
            )
