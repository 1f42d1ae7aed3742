"""Keeping decoded images and labels on disk."""

from pathlib import Path

import numpy as np

from surefoot.data._io.cache import RESERVE_BYTES, ArrayCache
from surefoot.data.segmentation.dataset import Sample, SegmentationDataset
from surefoot.data.segmentation.scan import CACHE_VERSION


class DecodedCache:
    """Loads like `dataset`, but decodes each sample once and memory-maps it from `folder` after that."""

    def __init__(
        self,
        dataset: SegmentationDataset,
        folder: Path,
        *,
        reserve_bytes: int = RESERVE_BYTES,
        alone: bool = False,
    ) -> None:
        """`alone` is for images so large that other processes should wait while one decodes."""
        self.dataset, self._alone = dataset, alone
        self.folder = Path(folder)
        label_map = dataset.label_map
        pixels = (np.dtype(np.uint8 if label_map.ignore_index == 255 else np.uint16), np.dtype((np.uint8, 3)))
        meaning = (CACHE_VERSION, label_map.by_colour, sorted(label_map.meanings.items()))
        self._cache = ArrayCache(self.folder, pixels, repr(meaning), reserve_bytes)

    def load(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        labels, image = self._cache.load(
            (sample.image, sample.mask), lambda: self.dataset.load(sample)[::-1], alone=self._alone
        )
        return image, labels
