"""Checking a detector's file against the model.

On made-up samples a detector finds nothing, so both are run with the score threshold at 0. Many scores then
nearly tie, and rounding decides which box NMS keeps. So where they differ, the model is run again with noise
in its layers, and only detections that withstand the noise are held against the file.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surefoot._tasks.exporting.checks import Trial
from surefoot._tasks.exporting.tracing import PREFIX
from surefoot.structures import Detections

THRESHOLD = "score_threshold"

_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}
_ROUNDING = {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear", "matmul", "sigmoid", "softmax"}
_TOLERANCE = 0.01  # Of a score, and of a box's longest side.
_NOISE, _NOISY_RUNS = 3e-5, 10  # Some hundred times float32's rounding.
_FRACTION_EXCUSED = 0.02


class Threshold(float):
    """A number whose place `tensor` takes in comparisons with tensors.

    So the threshold is one constant of the traced file, which the check can lower without tracing again.
    """

    tensor: Tensor

    def __new__(cls, value: float, tensor: Tensor) -> "Threshold":
        self = super().__new__(cls, value)
        self.tensor = tensor
        return self

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            if not isinstance(value, cls):
                return value
            return value.tensor if function.__name__.strip("_") in _COMPARISONS else float(value)

        return function(*map(plain, args), **{name: plain(value) for name, value in (kwargs or {}).items()})


class _Noise(TorchFunctionMode):
    """It reaches the scores themselves, so that it also breaks exact ties."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self._rng = rng

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in _ROUNDING and result.is_floating_point():
            result *= torch.as_tensor(1 + _NOISE * self._rng.standard_normal(result.shape, np.float32))
        return result


class DetectorTrial(Trial):
    def __init__(self, task: Any, file: onnx.ModelProto, **settings: Any) -> None:
        self._rng, self._found_in = np.random.default_rng(0), partial(_found_in, heading=task.heading)
        model, lowered = deepcopy(task.model), deepcopy(file)
        for constant in lowered.graph.initializer:
            if constant.name == PREFIX + THRESHOLD:
                constant.CopyFrom(onnx.numpy_helper.from_array(np.zeros((), np.float32), constant.name))
        threshold = {THRESHOLD: Threshold(task.settings.score_threshold, torch.zeros(()))}
        model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | threshold), with_kwargs=True)
        super().__init__(task, lowered, model, **settings)

    def compare(self, sample: np.ndarray, what: str, is_resized: bool) -> int:
        """Returns how many detections were compared."""
        expected = self.predict(sample, what)
        found = Detections(*map(torch.from_numpy, self.run(sample, what)))
        missing, extra = ~self._found_in(expected, found), (~self._found_in(found, expected)).sum()
        settled, most_extra = np.ones_like(missing), 0
        for _ in range(_NOISY_RUNS):
            excused = _FRACTION_EXCUSED * settled.sum()
            if (missing & settled).sum() <= excused and extra <= excused + 2 * most_extra:
                return int((settled & ~missing).sum())
            with _Noise(self._rng):
                other = self.predict(self._dithered(sample) if is_resized else sample, what)
            settled &= self._found_in(expected, other)
            most_extra = max(most_extra, (~self._found_in(other, expected)).sum(), (~settled).sum())
        lacks = f"lacks {missing.sum()} of the model's {len(missing)} boxes"
        raise self.disagreement(f"it {lacks} in {what}, and has {extra} others")

    def _dithered(self, image: np.ndarray) -> np.ndarray:
        """OpenCV's resize rounds some pixels differently on each kind of processor."""
        return (
            (image + self._rng.choice([-1, 0, 1], image.shape, p=[0.1, 0.8, 0.1]))
            .clip(0, 255)
            .astype(np.uint8)
        )


def _found_in(ours: Detections, theirs: Detections, heading: bool = False) -> np.ndarray:
    """Which of `ours` has a like in `theirs`."""
    (places, sides), (others, _) = _places(ours.boxes, heading), _places(theirs.boxes, heading)
    nearby = KDTree(others).query_ball_point(places, _TOLERANCE * sides + 1e-4, p=np.inf)
    labels, scores = theirs.labels.numpy(), theirs.scores.numpy()
    alike = (
        ((labels[rows] == label) & np.isclose(scores[rows], score, _TOLERANCE, 1e-6)).any()
        for rows, label, score in zip(nearby, ours.labels.tolist(), ours.scores.tolist(), strict=True)
    )
    return np.fromiter(alike, bool)


def _places(boxes: Tensor, heading: bool) -> tuple[np.ndarray, np.ndarray]:
    """Lengths that change little when a box does, however its angle wraps; and each box's longest side."""
    values = np.nan_to_num(boxes.numpy()).astype(np.float64)
    if values.shape[1] == 4:
        return values, (values[:, 2:] - values[:, :2]).max(1)
    axes = min(values.shape[1] // 2, 3)
    centre, sides, angle, velocity = np.split(values, [axes, 2 * axes, 2 * axes + 1], axis=1)
    longest = np.abs(sides).max(1, keepdims=True)
    if axes == 2 and not heading:  # A plain rectangle has no front, and a square no angle.
        sides, reach, angle = sides.sum(1, keepdims=True), sides[:, :1] - sides[:, 1:], 2 * angle
    else:
        reach = longest
    return np.hstack([centre, sides, reach * np.cos(angle), reach * np.sin(angle), velocity]), longest[:, 0]
