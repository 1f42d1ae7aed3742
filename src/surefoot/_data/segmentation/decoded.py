"""Keeping decoded samples on disk, for images that take longer to decode than to train on."""

import hashlib
import mmap
import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np

from surefoot._data.folders import stamp
from surefoot._data.segmentation.dataset import Sample, SegmentationDataset
from surefoot._data.segmentation.scan import CACHE_VERSION
from surefoot._files import atomic_path

# A file is this header (signature, height, width), then the labels, then the image.
_HEADER = struct.Struct("<32sQQ")


class DecodedCache:
    """Loads like `dataset`, but decodes each sample once and memory-maps it from `folder` after that.

    Any number of processes may share the folder. Nothing more is stored once the disk has less than
    `reserve_bytes` free, which leaves room for checkpoints.
    """

    def __init__(self, dataset: SegmentationDataset, folder: Path, *, reserve_bytes: int = 4 * 2**30) -> None:
        self.dataset = dataset
        self.folder = Path(folder)
        self.reserve_bytes = reserve_bytes
        label_map = dataset.label_map
        self._label_type = np.dtype(np.uint8 if label_map.ignore_index == 255 else np.uint16)
        meaning = (CACHE_VERSION, label_map.by_colour, sorted(label_map.meanings.items()))
        self._meaning = hashlib.sha256(repr(meaning).encode()).digest()

    def load(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        # Named by path alone, so that a changed sample replaces its old copy.
        name = hashlib.sha256(os.fsencode(f"{sample.image}\n{sample.mask}")).hexdigest()
        path = self.folder / name[:2] / name[2:32]
        signature = hashlib.sha256(self._meaning + stamp(sample.image, sample.mask).encode()).digest()
        if stored := self._map(path, signature):
            return stored
        image, labels = self.dataset.load(sample)
        with suppress(OSError):
            self._store(path, signature, image, labels)
        return image, labels

    def _map(self, path: Path, signature: bytes) -> tuple[np.ndarray, np.ndarray] | None:
        try:
            with path.open("rb") as file:
                # Copy-on-write, so that callers may change the arrays as they may fresh ones.
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            found, height, width = _HEADER.unpack_from(content)
        except (OSError, ValueError, struct.error):
            return None
        image_start = _HEADER.size + height * width * self._label_type.itemsize
        if found != signature or len(content) != image_start + height * width * 3:
            return None
        image: np.ndarray = np.ndarray((height, width, 3), np.uint8, content, image_start)
        return image, np.ndarray((height, width), self._label_type, content, _HEADER.size)

    def _store(self, path: Path, signature: bytes, image: np.ndarray, labels: np.ndarray) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free < self.reserve_bytes + image.nbytes + labels.nbytes:
            return
        # "x": workers on two machines can have one process id, and so one scratch name.
        with atomic_path(path, durable=False) as scratch, scratch.open("xb") as file:
            file.write(_HEADER.pack(signature, *labels.shape))
            file.write(labels.data)
            file.write(image.data)
