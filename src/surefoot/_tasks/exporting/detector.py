"""A detector's file: one image or one scan's points in, and final boxes out."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from surefoot._engine.user_code import unexpected
from surefoot._tasks.box_batches import STRIDE
from surefoot._tasks.exporting import pixels, scans
from surefoot._tasks.exporting.checks import clouded_noise
from surefoot._tasks.exporting.detections import THRESHOLD, DetectorTrial, Threshold
from surefoot._tasks.exporting.script import (
    DOUBLE,
    FLOAT,
    INT64,
    Doubles,
    Flags,
    Floats,
    Integers,
    best_first,
    op,
    script,
    where_true,
)
from surefoot._tasks.exporting.substitutes import Substituting, traceable
from surefoot._tasks.exporting.tracing import PREFIX, Step, surround, trace
from surefoot._tasks.image_detection import LEAST_SIDE, ImageDetection
from surefoot.structures import Detections

_EXAMPLE_STRIDES, _EXAMPLE_POINTS = (11, 13), 5003
_CHECKED_SIDES, _CHECKED_POINTS = ((45, 83), (290, 430)), (300, 20_000)  # Sides are the network's.
_NO_LIMIT = 2**62
_FACTOR, _DIVISORS, _LEAST = (PREFIX + name for name in ("factor", "divisors", "least"))


def facts(task: Any) -> dict[str, Any]:
    names = ("score_threshold", "nms_threshold", "long_side", "resize", "tile", "point_range")
    own = {name: getattr(task.settings, name) for name in names if hasattr(task.settings, name)}
    own |= {"heading": True} if task.heading else {}
    return own | (pixels.band_facts(task) if isinstance(task, ImageDetection) else scans.facts(task))


def convert(task: Any) -> onnx.ModelProto:
    settings = task.settings
    divisors: str | np.ndarray = _DIVISORS
    if isinstance(task, ImageDetection):
        # With the strides as axes, tracing knows that the sides are multiples of them, and proves far less.
        rows, columns = _EXAMPLE_STRIDES
        example, axes = torch.zeros(task.bands.count, rows, STRIDE, columns, STRIDE), [1, 3]
        given, filling, image = pixels.taken(task, "image", "height, width")
        before, limits = [*filling, _from_pixels(task, image)], {}
        least_side = task.least_side or -math.inf
        factor = _FACTOR if settings.fixed_side else np.array(settings.factor, np.float64)
        is_length = np.arange(task.box_width) < 4
        before.append(Step(_undoing, [factor, is_length, np.array(LEAST_SIDE)], [_DIVISORS, _LEAST]))
    else:
        example, axes = torch.zeros(1, _EXAMPLE_POINTS, len(task.inputs.mean)), [1]
        step, given = scans.before(task)
        before = [step]
        limits = {"max_detections": settings.max_detections, "candidates": settings.candidates}
        least_side, divisors = -math.inf, np.ones(task.box_width, np.float32)

    threshold = np.array(settings.score_threshold, np.float32)
    examples = {"input": example, THRESHOLD: torch.from_numpy(threshold)}
    network = trace(_Detect(task, limits), examples, axes, Detections._fields)
    if any(PREFIX + THRESHOLD in node.input for node in network.graph.node):
        network.graph.initializer.append(onnx.numpy_helper.from_array(threshold, PREFIX + THRESHOLD))
    constants = (
        np.array(least_side, np.float32),
        np.array([limits.get("max_detections", _NO_LIMIT)]),
        divisors,
    )
    raw: list[Any] = [*(PREFIX + name for name in Detections._fields), *constants]
    after, kind = Step(_finish, raw, Detections._fields), "float"
    if not isinstance(task, ImageDetection) and task.inputs.is_shifted:
        after, kind = Step(_finish_on_map, [*raw, scans.ORIGIN], Detections._fields), "double"
    elif task.box_width == 4:
        after = Step(_finish_clipped, [*raw, image, _LEAST], Detections._fields)
    found = f"{kind}[objects, {task.box_width}] boxes, float[objects] scores, int64[objects] labels"
    return surround(network, before, after, f"({given}) => ({found})")


def check(task: Any, file: onnx.ModelProto) -> bool:
    """Returns whether there were detections to compare."""
    takes_images = isinstance(task, ImageDetection)
    trial = DetectorTrial(task, file, **({"tile": None} if takes_images else {}))
    is_resized = (
        takes_images and task.bands.is_rgb and bool(task.settings.factor != 1 or task.settings.fixed_side)
    )
    return sum(trial.compare(sample, what, is_resized) for sample, what in _samples(task)) > 0


def _samples(task: Any) -> Iterator[tuple[np.ndarray, str]]:
    rng, settings = np.random.default_rng(0), task.settings
    if isinstance(task, ImageDetection):
        sizes = np.array(_CHECKED_SIDES) / max(settings.factor, 0.1)
        if settings.fixed_side:  # One is enlarged, and one shrunk.
            sizes = np.array([[0.3, 0.7], [1.3, 0.9]]) * settings.fixed_side
        for height, width in sizes.round().astype(int).tolist():
            yield clouded_noise(height, width, rng, task), f"a {height} x {width} image"
    else:
        for count in _CHECKED_POINTS:
            yield scans.made_up(task, count, rng), f"a scan of {count:,} points"


class _Detect(nn.Module):
    """The model, called as `predict` calls it, on a batch of one."""

    def __init__(self, task: Any, limits: dict[str, int]) -> None:
        super().__init__()
        self.model, self._name, self._contract = traceable(task.model), task.spec.name, task.contract
        named = inspect.signature(self.model.forward).parameters
        self._keywords = {name: value for name, value in limits.items() if name in named}
        self._score_threshold, self._nms_threshold = (
            task.settings.score_threshold,
            task.settings.nms_threshold,
        )

    def forward(self, inputs: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        if inputs.ndim == 5:
            inputs = inputs.view(1, inputs.shape[0], inputs.shape[1] * STRIDE, inputs.shape[3] * STRIDE)
        score = Threshold(self._score_threshold, threshold)
        with Substituting():
            raw = self.model(
                inputs, score_threshold=score, nms_threshold=self._nms_threshold, **self._keywords
            )
        if isinstance(raw, Detections) and raw.boxes.ndim == 3:
            return tuple(field[0] for field in raw)
        if isinstance(raw, list) and [type(one) for one in raw] == [Detections]:
            return tuple(raw[0])
        raise unexpected(self._name, raw, self._contract)


def _from_pixels(task: Any, image: str) -> Step:
    factor = task.settings.factor
    constants = [
        *pixels.normalisation(task.description),
        np.array([STRIDE]),
        np.array(task.bands.padding, np.float32),
    ]
    if side := task.settings.fixed_side:
        resize = pixels.to_long_side if task.bands.is_rgb else pixels.to_long_side_floats
        return Step(resize, [image, *constants, np.array(side, np.float64)], [PREFIX + "input", _FACTOR])
    if factor == 1:
        return Step(pixels.padded, [image, *constants], [PREFIX + "input"])
    if task.bands.is_rgb:
        resize = pixels.shrunk if factor < 1 else pixels.enlarged
    else:
        resize = pixels.shrunk_floats if factor < 1 else pixels.enlarged_floats
    return Step(resize, [image, *constants, np.array(factor, np.float64)], [PREFIX + "input"])


@script
def _undoing(factor: Doubles, is_length: Flags, least_side: Doubles) -> tuple[Floats, Floats]:
    """What to divide a box by to undo resizing, and `least_side` in the image's own pixels."""
    return op.Where(is_length, op.Cast(factor, to=FLOAT), 1.0), op.Cast(least_side / factor, to=FLOAT)


@script
def _finish(
    boxes: Floats, scores: Floats, labels: Integers, least_side: Floats, most: Integers, divisors: Floats
) -> tuple[Floats, Floats, Integers]:
    """Best first, with no padding, and in the image's own pixels."""
    exact = op.Cast(boxes, to=FLOAT)
    score = op.Cast(scores, to=FLOAT)
    label = op.Cast(labels, to=INT64)
    thin = (exact[:, 2] < least_side) | (exact[:, 3] < least_side)
    real = where_true((label >= 0) & op.Not(thin))
    rows = op.Slice(op.Gather(real, best_first(op.Gather(score, real))), [0], most)
    return op.Gather(exact, rows) / divisors, op.Gather(score, rows), op.Gather(label, rows)


@script
def _finish_clipped(
    boxes: Floats,
    scores: Floats,
    labels: Integers,
    least_side: Floats,
    most: Integers,
    divisors: Floats,
    image: Floats,
    least_clipped: Floats,
) -> tuple[Floats, Floats, Integers]:
    """For axis-aligned boxes. Only the shape of `image` matters."""
    whole, score, label = _finish(boxes, scores, labels, least_side, most, divisors)
    ends = op.Cast(op.Gather(op.Shape(image), [1, 0, 1, 0]), to=FLOAT)
    box = op.Min(op.Relu(whole), ends)
    rows = where_true((box[:, 2] - box[:, 0] >= least_clipped) & (box[:, 3] - box[:, 1] >= least_clipped))
    return op.Gather(box, rows), op.Gather(score, rows), op.Gather(label, rows)


@script
def _finish_on_map(
    boxes: Floats,
    scores: Floats,
    labels: Integers,
    least_side: Floats,
    most: Integers,
    divisors: Floats,
    origin: Doubles,
) -> tuple[Doubles, Floats, Integers]:
    local, score, label = _finish(boxes, scores, labels, least_side, most, divisors)
    return (
        op.Cast(local, to=DOUBLE) + op.Pad(origin, op.Concat([0], op.Shape(divisors) - 3, axis=0)),
        score,
        label,
    )
