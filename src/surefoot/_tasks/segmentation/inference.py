"""Running a segmenter over whole images or sliding windows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot import ops
from surefoot._engine.precision import autocast
from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.segmentation.settings import InferenceSettings
from surefoot.models import Segmenter

PIXELS_A_BATCH = 2**21
MOST_PIXELS_WHOLE = 2**26  # The activations of a larger image would not fit in memory, so it is slid over.


class Inference:
    """Images are `(N, H, W, 3)` RGB bytes, on any device. The model must be in evaluation mode."""

    def __init__(
        self, model: Segmenter, normalize: Normalizer, settings: InferenceSettings, device: torch.device
    ) -> None:
        self.model, self.device = model, device
        self._normalize, self._settings = normalize, settings

    @torch.no_grad()
    def labels(self, image: np.ndarray) -> np.ndarray:
        """The `(H, W)` classes of one image."""
        labels = np.empty(image.shape[:2], np.min_scalar_type(self.model.num_classes))
        for rows, logits in self._logit_bands(
            torch.from_numpy(np.require(image, requirements=["C", "W"]))[None]
        ):
            best = ops.resize_argmax(logits, labels[rows].shape, align_corners=self.model.align_corners)
            labels[rows] = best[0].cpu().numpy()
        return labels

    @torch.no_grad()
    def add_confusion(self, matrix: Tensor, images: Tensor, labels: Tensor, ignore_index: int) -> None:
        for rows, logits in self._logit_bands(images):
            target = labels[:, rows].to(self.device)
            matrix += ops.resize_confusion_matrix(
                logits, target, ignore_index=ignore_index, align_corners=self.model.align_corners
            )

    def _logit_bands(self, images: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Rows of the images, with logits that give their classes once resized to them."""
        settings, (height, width) = self._settings, images.shape[1:3]
        if math.prod(settings.input_size(height, width)) > MOST_PIXELS_WHOLE:
            settings = replace(settings, inference="sliding")
        size = settings.input_size(height, width)
        if settings.inference == "sliding" and size == (height, width):
            yield from self._slide(
                lambda rows: self._normalize(images[:, rows].to(self.device)), len(images), size
            )
            return
        inputs = self._normalize(images.to(self.device))
        if size != (height, width):
            inputs = F.interpolate(
                inputs, size, mode="bilinear", antialias=size[0] < height or size[1] < width
            )
        if settings.inference == "whole":
            yield slice(None), self._logits(inputs)
        else:
            bands = self._slide(lambda rows: inputs[:, :, rows], len(images), size)
            yield slice(None), torch.cat([band for _, band in bands], dim=2)

    def _logits(self, inputs: Tensor) -> Tensor:
        with autocast(self._settings.precision, self.device):
            return self.model(inputs.contiguous(memory_format=torch.channels_last)).logits

    def _slide(
        self, input_rows: Callable[[slice], Tensor], images: int, size: tuple[int, int]
    ) -> Iterator[tuple[slice, Tensor]]:
        """The mean logits of overlapping windows. Only one row of windows is held at full resolution."""
        assert self._settings.window
        height, width = size
        tall, wide = min(self._settings.window[0], height), min(self._settings.window[1], width)
        lefts = _window_starts(width, wide, self._settings.overlap)
        windows_a_batch = max(1, PIXELS_A_BATCH // (images * tall * wide))
        sums = torch.zeros(images, self.model.num_classes, tall, width, device=self.device)
        counts = sums.new_zeros(tall, width)
        for top, next_top in pairwise([*_window_starts(height, tall, self._settings.overlap), height]):
            inputs = input_rows(slice(top, top + tall))
            for first in range(0, len(lefts), windows_a_batch):
                spans = [slice(left, left + wide) for left in lefts[first : first + windows_a_batch]]
                logits = self._logits(torch.cat([inputs[..., span] for span in spans]))
                for span, window in zip(spans, logits.float().split(images), strict=True):
                    sums[..., span] += ops.resize_bilinear(window, (tall, wide), self.model.align_corners)
                    counts[:, span] += 1
            finished = next_top - top
            yield slice(top, next_top), sums[:, :, :finished] / counts[:finished]
            sums, counts = (F.pad(part[..., finished:, :], (0, 0, 0, finished)) for part in (sums, counts))


def _window_starts(length: int, window: int, overlap: float) -> list[int]:
    """Evenly strided, with the last pulled back to end at the edge."""
    return [*range(0, length - window, max(1, round(window * (1 - overlap)))), length - window]
