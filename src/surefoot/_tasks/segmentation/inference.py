"""Running a segmenter over whole images or sliding windows."""

from collections.abc import Iterator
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
        for rows, logits in self._logit_bands(torch.tensor(image)[None]):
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
        inputs = self._normalize(images.to(self.device))
        height, width = inputs.shape[2:]
        size = self._settings.input_size(height, width)
        if size != (height, width):
            inputs = F.interpolate(
                inputs, size, mode="bilinear", antialias=size[0] < height or size[1] < width
            )
        if self._settings.inference == "whole":
            yield slice(None), self._logits(inputs)
        elif size == (height, width):
            yield from self._slide(inputs)
        else:
            yield slice(None), torch.cat([band for _, band in self._slide(inputs)], dim=2)

    def _logits(self, inputs: Tensor) -> Tensor:
        with autocast(self._settings.precision, self.device):
            return self.model(inputs.contiguous(memory_format=torch.channels_last)).logits

    def _slide(self, inputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The mean logits of overlapping windows. Only one row of windows is held at full resolution."""
        assert self._settings.window
        images, _, height, width = inputs.shape
        tall, wide = min(self._settings.window[0], height), min(self._settings.window[1], width)
        lefts = _window_starts(width, wide, self._settings.overlap)
        windows_a_batch = max(1, PIXELS_A_BATCH // (images * tall * wide))
        sums = inputs.new_zeros(images, self.model.num_classes, tall, width)
        counts = inputs.new_zeros(tall, width)
        for top, next_top in pairwise([*_window_starts(height, tall, self._settings.overlap), height]):
            for first in range(0, len(lefts), windows_a_batch):
                spans = [slice(left, left + wide) for left in lefts[first : first + windows_a_batch]]
                logits = self._logits(torch.cat([inputs[:, :, top : top + tall, span] for span in spans]))
                for span, window in zip(spans, logits.float().split(images), strict=True):
                    sums[..., span] += ops.resize_bilinear(window, (tall, wide), self.model.align_corners)
                    counts[:, span] += 1
            finished = next_top - top
            yield slice(top, next_top), sums[:, :, :finished] / counts[:finished]
            sums, counts = (F.pad(part[..., finished:, :], (0, 0, 0, finished)) for part in (sums, counts))


def _window_starts(length: int, window: int, overlap: float) -> list[int]:
    """Evenly strided, with the last pulled back to end at the edge."""
    return [*range(0, length - window, max(1, round(window * (1 - overlap)))), length - window]
