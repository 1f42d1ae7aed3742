"""From image bytes to a network's input."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
_LUMA = np.array([0.299, 0.587, 0.114])
_MID_GREY = 115


class Normalizer:
    """Turns `(N, H, W, 3)` RGB bytes into channels-last floats, in one kernel."""

    def __init__(
        self, device: torch.device, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        self.mean, self.std = tuple(mean), tuple(std)
        self._scale = 1 / torch.tensor(self.std, device=device)
        self._offset = -torch.tensor(self.mean, device=device) * self._scale

    def __call__(self, images: Tensor) -> Tensor:
        return torch.addcmul(self._offset, images, self._scale).permute(0, 3, 1, 2)


def jitter_colours(image: np.ndarray, rng: np.random.Generator, strength: float) -> None:
    """Vary brightness, contrast and saturation in place, as one affine map, so that they cost one pass."""
    if not strength:
        return
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    mixing = saturation * np.eye(3) + (1 - saturation) * _LUMA
    offset = np.full((3, 1), (1 - contrast) * _MID_GREY)
    cv2.transform(image, brightness * np.hstack([contrast * mixing, offset]), dst=image)
