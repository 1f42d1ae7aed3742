"""Filling in what the settings leave to the dataset: KITTI's usual values for KITTI, and else its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from surefoot._tasks.lidar.settings import LidarSettings, Range
from surefoot.data._lidar.boxes import within
from surefoot.data._lidar.checking import LidarReport
from surefoot.data._lidar.dataset import OTHER, Frame, all_boxes
from surefoot.data._report import first_few
from surefoot.errors import InputError
from surefoot.models._pillars.anchors import KITTI_ANCHORS
from surefoot.models._pillars.backbone import LARGEST_STRIDE, STRIDE

_KITTI_PILLAR = 0.16
_KITTI_PILLARS, _OTHER_PILLARS, _LEAST_EVAL_PILLARS = 16_000, 64_000, 40_000
_PILLARS_ACROSS_AN_OBJECT = 3.75  # As across KITTI's narrowest anchor.
_USUAL_CANVAS_SIDE = 512
_MARGIN = 0.05
_NEAR_THE_MIDDLE = (0.75, 0.25, 1)  # In sides of the range. A sensor may face along x, from high above.
_LEAST_SHARE_IN_RANGE = 0.9
_EPOCHS, _LEAST_FRAMES = 80, 24_000


class Fitter:
    """`frames` are those to train on, with labels numbered as `classes` are."""

    def __init__(
        self, frames: Sequence[Frame], classes: tuple[str, ...], report: LidarReport, defaults: dict[str, Any]
    ) -> None:
        self._frames, self._classes, self._report = len(frames), classes, report
        boxes, labels, box_points = all_boxes(frames)
        learnable = (labels != OTHER) & (box_points > 0)
        self._boxes, self._labels = boxes[learnable].astype(np.float64), labels[learnable]
        self._is_kitti = "point_range" in defaults
        self._defaults = defaults

    def settings(self, asked: LidarSettings, warn: Callable[[str], None]) -> LidarSettings:
        if len(asked.paste) not in (1, len(self._classes)):
            hint = f"Give one for all classes, or one for each of {first_few(self._classes)}."
            raise InputError(f"paste has {len(asked.paste)} counts", argument="paste", hint=hint)
        bounds = asked.point_range or (self._defaults["point_range"] if self._is_kitti else self._extent())
        pillar = asked.pillar_size or self._pillar_size(bounds)
        if not (asked.point_range or self._is_kitti):
            bounds = _whole_cells(bounds, pillar * LARGEST_STRIDE)
        self._check_coverage(bounds, warn)
        if small := [name for name, side in self._narrow_sides().items() if side < STRIDE * pillar]:
            warn(
                f"pillars of {pillar:g} m put anchors further apart than {first_few(small)} is wide, so many "
                "will be missed. Lower pillar_size, and narrow point_range if memory runs short."
            )
        usual_epochs = max(_EPOCHS, math.ceil(_LEAST_FRAMES / self._frames))
        return replace(
            asked,
            epochs=usual_epochs if asked.epochs == "auto" else asked.epochs,
            classes=self._classes,
            point_range=bounds,
            pillar_size=pillar,
            fit_anchors=not self._is_kitti if asked.fit_anchors == "auto" else asked.fit_anchors,
            max_pillars=asked.max_pillars or (_KITTI_PILLARS if self._is_kitti else _OTHER_PILLARS),
        )

    def model_options(self, settings: LidarSettings, stored: dict[str, Any] | None) -> dict[str, Any]:
        """`stored` are a checkpoint's, whose anchors stay although the data may have grown."""
        assert settings.max_pillars
        anchors = [
            KITTI_ANCHORS[name] if name in KITTI_ANCHORS and not settings.fit_anchors else self._anchor(label)
            for label, name in enumerate(self._classes)
        ]
        # The batch norms' running statistics must keep up with a short run.
        derived = {
            "anchors": anchors,
            "momentum": min(max(50 / settings.total_steps(self._frames), 0.01), 0.1),
        }
        if stored and len(stored["anchors"]) == len(anchors):
            derived = {name: stored[name] for name in derived}
        names = ("point_range", "pillar_size", "max_points", "max_pillars", "width", "depths")
        asked = {name: getattr(settings, name) for name in names}
        return {**derived, **asked, "max_eval_pillars": max(settings.max_pillars, _LEAST_EVAL_PILLARS)}

    def _anchor(self, label: int) -> list[float]:
        """The mean dx, dy, dz and z of a class, or of all boxes if it has none."""
        own = self._labels == label
        boxes = self._boxes[own] if own.any() else self._boxes
        if not len(boxes):
            return list(KITTI_ANCHORS["Car"][:4])
        return [float(f"{value:.4g}") for value in boxes[:, [3, 4, 5, 2]].mean(0)]

    def _narrow_sides(self) -> dict[str, float]:
        return {name: min(self._anchor(label)[:2]) for label, name in enumerate(self._classes)}

    def _extent(self) -> Range:
        low, high = np.reshape(self._report.point_range, (2, 3))
        places = np.vstack([low, high, self._boxes[:, :3]])  # The report knows only the train split.
        low, high = places.min(0), places.max(0)
        margin = np.maximum(_MARGIN * (high - low), 0.1)
        return _as_range(low - margin, high + margin)

    def _pillar_size(self, bounds: Range) -> float:
        """Fine enough for the narrowest class, unless that makes the canvas much larger than KITTI's."""
        narrowest = min(self._narrow_sides().values())
        fine = _KITTI_PILLAR if self._is_kitti else min(_KITTI_PILLAR, narrowest / _PILLARS_ACROSS_AN_OBJECT)
        coarse = math.sqrt((bounds[3] - bounds[0]) * (bounds[4] - bounds[1])) / _USUAL_CANVAS_SIDE
        return float(f"{max(fine, coarse):.2g}")

    def _share_in(self, bounds: Range) -> float:
        return float(within(self._boxes, bounds).mean()) if len(self._boxes) else 1

    def _check_coverage(self, bounds: Range, warn: Callable[[str], None]) -> None:
        hint = f"The data spans {list(self._report.point_range)}."
        if not len(self._boxes):
            warn(f"no training frame has a box of {first_few(self._classes)} with points in it")
        elif not (share := self._share_in(bounds)):
            problem = f"no training object lies within point_range {list(bounds)}"
            raise InputError(problem, argument="point_range", value=bounds, hint=hint)
        elif share < _LEAST_SHARE_IN_RANGE:
            warn(f"{1 - share:.0%} of the training objects lie outside point_range, and are left out. {hint}")


def pivot_of(bounds: Sequence[float]) -> tuple[float, ...]:
    """Where to mirror, turn and scale about: the origin, unless that would throw scenes out of range."""
    low, high = np.reshape(bounds, (2, 3))
    middle = (low + high) / 2
    far = np.abs(middle) > (high - low) * _NEAR_THE_MIDDLE
    far[:2] = far[:2].any()
    return tuple(np.where(far, middle, 0).tolist())


def _whole_cells(bounds: Range, cell: float) -> Range:
    """Widened to what the canvas would be padded to anyway."""
    low, high = np.reshape(bounds, (2, 3))
    spare = -(high - low) % cell * (1, 1, 0)
    start = (low - spare / 2).round(2)
    return _as_range(start, start + high - low + spare)


def _as_range(low: np.ndarray, high: np.ndarray) -> Range:
    return cast("Range", tuple(np.concatenate([low, high]).round(4).tolist()))
