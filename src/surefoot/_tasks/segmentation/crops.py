"""Training batches: random crops, as bytes, so that little crosses to the GPU."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from surefoot._engine.task import Batch, Draw
from surefoot._tasks.segmentation.settings import SegmentationSettings
from surefoot.data._segmentation.dataset import SegmentationDataset
from surefoot.data.transforms._basic import jitter_colours
from surefoot.data.transforms._masks import random_crop


class TrainingCrops:
    def __init__(
        self,
        dataset: SegmentationDataset,
        settings: SegmentationSettings,
        cache: Path | None = None,
        *,
        huge: bool = False,
    ) -> None:
        self._dataset = dataset = dataset._cached(cache, alone=huge) if cache else dataset
        self._samples, self._ignore_index = dataset.split("train"), dataset.ignore_index
        self._settings = settings

    def __len__(self) -> int:
        return len(self._samples)

    def name(self, index: int) -> str:
        return self._dataset._name("train", index)

    def batch(self, draws: Sequence[Draw]) -> Batch:
        """Images are `(N, H, W, 3)` and labels `(N, H, W)`."""
        settings = self._settings
        assert settings.crop
        images = np.empty((len(draws), *settings.crop, 3), np.uint8)
        labels = np.empty(images.shape[:3], np.min_scalar_type(self._ignore_index))
        for slot, (index, rng) in enumerate(draws):
            sample = self._samples[index].replace()
            image, mask = sample.image, sample.mask
            factor = settings.resize_factor(*mask.shape)
            random_crop(
                image,
                mask,
                rng,
                size=settings.crop,
                scale=(settings.scale[0] * factor, settings.scale[1] * factor),
                flip=settings.flip,
                ignore_index=self._ignore_index,
                max_class_fraction=settings.max_class_share,
                out_image=images[slot],
                out_labels=labels[slot],
            )
            jitter_colours(images[slot], rng, settings.jitter)
        return {"images": torch.from_numpy(images), "labels": label_tensor(labels)}


def label_tensor(labels: np.ndarray) -> torch.Tensor:
    """torch can do little with uint16."""
    return torch.from_numpy(labels if labels.dtype == np.uint8 else labels.astype(np.int32))
