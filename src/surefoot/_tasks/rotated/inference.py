"""Running a detector over an image of any size."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
import torch

from surefoot import ops
from surefoot._engine.precision import autocast
from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.rotated.merging import merge_tiles, select
from surefoot._tasks.rotated.settings import InferenceSettings, whole_strides
from surefoot._tasks.rotated.tiling import Tiling, plan_tiles
from surefoot.data._io.images import PAD_COLOUR
from surefoot.models import RotatedDetector
from surefoot.structures import Detections

_PIXELS_A_BATCH = {"cuda": 2**22, "cpu": 2**20}
_LEAST_SIDE = 0.5  # In the network's pixels. Result files would round a thinner box to a line.


class Outlines(NamedTuple):
    """Detections as scoring, drawing and result files take them. Polygons are `(N, 4, 2)`."""

    polygons: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def from_score(self, least: float) -> "Outlines":
        return Outlines(*(field[self.scores >= least] for field in self))


def outlines(found: Detections) -> Outlines:
    return Outlines(ops.box_corners(found.boxes.double()).numpy(), found.scores.numpy(), found.labels.numpy())


class Inference:
    """The model must be in evaluation mode."""

    def __init__(
        self, model: RotatedDetector, normalize: Normalizer, settings: InferenceSettings, device: torch.device
    ) -> None:
        self.settings = settings
        self._model, self._normalize, self._device = model, normalize, device

    @torch.no_grad()
    def detect(self, image: np.ndarray) -> Detections:
        """The objects in `(H, W, 3)` RGB bytes, best first, in the image's pixels and on the CPU."""
        settings = self.settings
        image = _resized(image, settings.factor)
        tiling = plan_tiles(image.shape[0], image.shape[1], settings.tile, settings.overlap)
        found = merge_tiles(list(self._detect_tiles(image, tiling)), tiling, settings.nms_iou)
        found.boxes[:, :4] /= settings.factor
        return found

    def _detect_tiles(self, image: np.ndarray, tiling: Tiling) -> Iterator[Detections]:
        windows, (width, height) = tiling.windows, tiling.sides
        at_once = max(1, _PIXELS_A_BATCH[self._device.type] // (width * height))
        for first in range(0, len(windows), at_once):
            group = windows[first : first + at_once]
            # Padded as training crops are.
            tiles = np.empty((len(group), whole_strides(height), whole_strides(width), 3), np.uint8)
            tiles[:, height:] = tiles[:, :, width:] = PAD_COLOUR
            for tile, (left, top, right, bottom) in zip(tiles, group, strict=True):
                tile[:height, :width] = image[top:bottom, left:right]
            with autocast(self.settings.precision, self._device):
                padded = self._model(
                    self._normalize(torch.from_numpy(tiles).to(self._device)),
                    score_threshold=self.settings.min_score,
                    nms_threshold=self.settings.nms_iou,
                )
            for found in Detections(*(field.cpu() for field in padded)).per_sample():
                yield select(found, found.boxes[:, 2:4].amin(1) >= _LEAST_SIDE)


def _resized(image: np.ndarray, factor: float) -> np.ndarray:
    """By exactly `factor` along both axes, which keeps rectangles rectangles."""
    if factor == 1:
        return image
    if (missing := int(1 / factor) + 1 - min(image.shape[:2])) > 0:  # It would shrink to nothing.
        image = cv2.copyMakeBorder(image, 0, missing, 0, missing, cv2.BORDER_CONSTANT, value=PAD_COLOUR)
    method = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=method)
