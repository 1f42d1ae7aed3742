"""Choosing the parts of images that a sample is given, within a budget of pixels.

All crops have one size, so that a batch is one call of the encoder and none of it is padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from surefoot.data._io.cache import ArrayCache
from surefoot.data._io.images import PAD_COLOUR
from surefoot.data._points.photos import Photo

_MARGIN = 8
_LEAST_FRACTION_OF_FRAME = 0.02
_UNSEEN_WEIGHT = 2


class Crops(NamedTuple):
    """`(I, H, W, 3)` RGB bytes; the rows of the views that are in them; and each one's crop and (x, y)."""

    images: np.ndarray
    views: np.ndarray
    owners: np.ndarray
    pixels: np.ndarray


@dataclass(frozen=True)
class Cropping:
    """
    Attributes:
        size: A crop's height and width, once images are resized by `scale`.
        most: The crops that a sample may have.
        decoded: A folder in which to keep images decoded.
    """

    size: tuple[int, int]
    scale: float
    most: int
    decoded: Path | None = None

    def __call__(
        self,
        photos: Sequence[Photo],
        voxels: np.ndarray,
        images: np.ndarray,
        pixels: np.ndarray,
        rng: np.random.Generator,
    ) -> Crops:
        """Each view is given by its voxel, its place in `photos` and its pixel."""
        pixels, tiles = pixels.astype(np.float32), np.full(len(images), -1)
        corners: list[tuple[int, int, int]] = []
        order = np.argsort(images, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(images[order])) + 1) if len(order) else ():
            image = int(images[own[0]])
            full, frame = _sides(photos[image], 1), _sides(photos[image], self.scale)
            pixels[own] = ((pixels[own] + 0.5) * (frame / full) - 0.5).clip(0, frame - 1)
            if (np.ptp(pixels[own], axis=0) + 1).prod() >= _LEAST_FRACTION_OF_FRAME * frame.prod():
                numbers, places = self._cover(pixels[own], frame, rng)
                tiles[own] = len(corners) + numbers
                corners += [(image, left, top) for left, top in places]
        views = np.flatnonzero(tiles >= 0)
        drawn = self._draw(tiles[views], voxels[views], len(corners), rng)
        views = views[np.isin(tiles[views], drawn)]
        chosen, owners = (
            np.array(corners, np.int64).reshape(-1, 3)[drawn],
            np.searchsorted(drawn, tiles[views]),
        )
        shifted = (pixels[views] - chosen[owners, 1:]).astype(np.float32)
        return Crops(self._cut(photos, chosen), views, owners, shifted)

    def _cover(
        self, pixels: np.ndarray, frame: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, list[list[int]]]:
        """The fewest crops that cover the pixels' box: each pixel's, and their top left corners."""
        side = np.array(self.size[::-1])
        low, high = np.floor(pixels.min(0)).astype(int), np.ceil(pixels.max(0)).astype(int) + 1
        padded = np.minimum(high + _MARGIN, frame) - np.maximum(low - _MARGIN, 0)
        counts = np.where(padded <= side, 1, -((low - high) // (side - 2 * _MARGIN)))
        step = -((low - high) // counts)
        starts = low + step * np.stack(np.unravel_index(np.arange(counts.prod()), tuple(counts)), axis=1)
        spare = side - step
        margin = np.minimum(_MARGIN, spare // 2)
        corners = starts - rng.integers(margin, spare - margin + 1, starts.shape)
        places = ((pixels - low) // step).astype(int)
        return places @ [counts[1], 1], corners.clip(0, np.maximum(frame - side, 0)).tolist()

    def _draw(
        self, tiles: np.ndarray, voxels: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """At random, favouring crops that see many voxels, and above all those that no drawn crop sees."""
        sizes = np.bincount(tiles, minlength=count).astype(float)
        if np.count_nonzero(sizes) <= self.most:
            return np.flatnonzero(sizes)
        left, seen = sizes > 0, np.zeros(voxels.max() + 1, bool)
        for _ in range(self.most):
            unseen = np.bincount(tiles, minlength=count)
            weights = left * (sizes / sizes[left].max() + _UNSEEN_WEIGHT * unseen / max(unseen.max(), 1))
            tile = rng.choice(count, p=weights / weights.sum())
            left[tile], seen[voxels[tiles == tile]] = False, True
            tiles, voxels = (each[~seen[voxels]] for each in (tiles, voxels))
        return np.flatnonzero((sizes > 0) & ~left)

    def _cut(self, photos: Sequence[Photo], chosen: np.ndarray) -> np.ndarray:
        height, width = self.size
        crops = np.empty((len(chosen), height, width, 3), np.uint8)
        for index in np.unique(chosen[:, 0]):
            image = self._read(photos[index])
            for row in np.flatnonzero(chosen[:, 0] == index):
                _, left, top = chosen[row]
                part = image[top : top + height, left : left + width]
                below, beside = height - part.shape[0], width - part.shape[1]
                crops[row] = cv2.copyMakeBorder(
                    part, 0, below, 0, beside, cv2.BORDER_CONSTANT, value=PAD_COLOUR
                )
        return crops

    def _read(self, photo: Photo) -> np.ndarray:
        def decode() -> tuple[np.ndarray]:
            image = photo.read()
            sides = _sides(photo, self.scale).tolist()
            return (image if self.scale == 1 else cv2.resize(image, sides, interpolation=cv2.INTER_AREA),)

        if not (self.decoded and photo.has_file):
            return decode()[0]
        cache = ArrayCache(
            self.decoded / f"scale-{self.scale:g}", (np.dtype((np.uint8, 3)),), f"1 {self.scale}"
        )
        return cache.load([photo.path], decode)[0]


def crops_in(frames: float, frame_size: Sequence[float], crop_size: Sequence[int]) -> int:
    """How many crops hold the pixels of so many whole frames."""
    return max(1, round(frames * math.prod(frame_size) / math.prod(crop_size)))


def _sides(photo: Photo, scale: float) -> np.ndarray:
    """Width, then height."""
    assert photo.lens.size
    return np.maximum(np.rint(np.array(photo.lens.size[::-1]) * scale), 1).astype(int)
