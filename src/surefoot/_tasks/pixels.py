"""From image bytes to a network's input."""

from collections.abc import Sequence

import torch
from torch import Tensor

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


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
