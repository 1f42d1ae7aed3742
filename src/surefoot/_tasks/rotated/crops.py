"""Training batches: random crops, as bytes, with their boxes padded to one of a few lengths."""

from collections.abc import Sequence

import numpy as np
import torch

from surefoot._engine.task import Batch, Draw
from surefoot._tasks.padding import padded
from surefoot._tasks.rotated.settings import RotatedSettings
from surefoot.data._rotated.dataset import BoxSample
from surefoot.data.transforms._basic import jitter_colours
from surefoot.data.transforms._rotated import plan_sites, random_crop

# Padding costs next to nothing, while each new shape costs a CUDA graph.
_MOST_ROWS_UNNEEDED = 1024


class TrainingCrops:
    """An epoch takes one crop of a small image, and as many of a large one as cover it."""

    def __init__(self, samples: Sequence[BoxSample], settings: RotatedSettings) -> None:
        assert settings.crop
        self._settings, self._size = settings, settings.crop
        height, width = (round(side / settings.factor) for side in settings.crop)
        self._sites = plan_sites(samples, window=(height, width))
        needed = min(max(len(sample.labels) for sample in samples), _MOST_ROWS_UNNEEDED)
        self._least_rows = 1 << max(needed - 1, 0).bit_length()

    def __len__(self) -> int:
        return len(self._sites)

    def name(self, index: int) -> str:
        return self._sites[index].sample.name

    def batch(self, draws: Sequence[Draw]) -> Batch:
        """Images are `(N, H, W, 3)`, boxes `(N, G, 5)` and labels `(N, G)`, with -1 for padding."""
        images = np.empty((len(draws), *self._size, 3), np.uint8)
        objects = [self._crop(*draw, out=image) for draw, image in zip(draws, images, strict=True)]
        boxes, labels = zip(*objects, strict=True)
        return {
            "images": torch.from_numpy(images),
            "boxes": padded(boxes, self._least_rows, 0).float(),
            "labels": padded(labels, self._least_rows, -1),
        }

    def _crop(self, index: int, rng: np.random.Generator, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        settings, site = self._settings, self._sites[index]
        objects = random_crop(
            site.sample.image,
            site,
            rng,
            scale=(settings.scale[0] * settings.factor, settings.scale[1] * settings.factor),
            flip=settings.flip,
            rotate90=settings.turn,
            rotate_probability=settings.rotate,
            out=out,
        )
        jitter_colours(out, rng, settings.jitter)
        return objects
