"""Running a file in ONNX Runtime beside its model, on made-up samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from torch import nn

from surefoot._engine.user_code import blaming
from surefoot._tasks.image_task import ImageTask
from surefoot.data._bands import Bands, resized
from surefoot.errors import InputError

EXPECTED = (
    "To be exported, a model must treat inputs of any size alike, and be one that torch.export can trace."
)


class Trial:
    """`settings` replace the task's own in `predict`. `what` names a sample, for errors."""

    def __init__(self, task: Any, file: onnx.ModelProto, model: nn.Module, **settings: Any) -> None:
        import onnxruntime

        self._name, changed = task.spec.name, replace(task.settings, precision="float32", **settings)
        self._task = type(task)(task.spec, model, changed, task.description, task.world, task.terminal)
        if isinstance(self._task, ImageTask):  # A file takes the bands that have been chosen.
            self._task.bands = task.bands.after_reading()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised too.
        options.intra_op_num_threads = task.threads
        with blaming(f"{self._name}, exported and opened in ONNX Runtime", EXPECTED):
            self._session = onnxruntime.InferenceSession(
                file.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )

    def predict(self, sample: np.ndarray, what: str, probabilities: bool = False) -> Any:
        with blaming(f"{self._name}, run on {what}", EXPECTED):
            return self._task.predict_batch([self._task.from_arrays(sample, [])], probabilities)[0]

    def run(self, sample: np.ndarray, what: str) -> list[np.ndarray]:
        with blaming(f"{self._name}, exported and run on {what}", EXPECTED):
            return self._session.run(None, {self._session.get_inputs()[0].name: sample})

    def disagreement(self, problem: str) -> InputError:
        return InputError(f"exported, {problem}", source=self._name, hint=f"Nothing was written. {EXPECTED}")


def clouded_noise(height: int, width: int, rng: np.random.Generator, task: Any = None) -> np.ndarray:
    """An image with blotches of all sizes. To a network, white noise looks the same everywhere."""
    bands = task.bands if task else Bands()
    image = np.full((height, width, bands.count), 128, np.float32)
    for cell in (1, 4, 16, 64):
        noise = rng.standard_normal((height // cell + 2, width // cell + 2, bands.count), np.float32)
        image += 45 * resized(noise, (width, height))
    if bands.is_rgb:
        return image.clip(0, 255).astype(np.uint8)
    image[4::8, 4::8] = np.nan  # Scattered, since `predict` drops boxes that lie wholly on nodata.
    return ((image - 128) / 64 * task.description["std"] + task.description["mean"]).astype(np.float32)


def scattered_points(
    count: int, point_range: Sequence[float], intensity: float, rng: np.random.Generator
) -> np.ndarray:
    """A scan with clumps of all sizes, which reach a little beyond the range."""
    low, high = np.reshape(point_range, (2, 3))
    clumps = rng.integers(0, 64, count)
    spreads = rng.choice([0.003, 0.01, 0.03, 0.2], (64, 3)) * [1, 1, 5]
    places = rng.random((64, 3))[clumps] + spreads[clumps] * rng.standard_normal((count, 3))
    return np.c_[low + places * (high - low), intensity * rng.random(count)].astype(np.float32)
