"""The settings of both kinds of box in images, and their training batches: crops, mosaics and mixup."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any, ClassVar, Literal

import cv2
import numpy as np
import torch

from surefoot._engine.loader import Batch, Draw, TrainingData, padded
from surefoot._engine.retry import retrying
from surefoot._engine.settings import Settings, setting
from surefoot._engine.user_code import Source
from surefoot._tasks.image_bands import ImageSettings
from surefoot.data._bands import Windows
from surefoot.data.transforms._basic import jitter_bands, jitter_colours
from surefoot.data.transforms._rotated import Site, plan_sites, random_crop

STRIDE = 32
_MOST_ROWS_UNNEEDED = 1024  # Padding costs next to nothing, while each new shape costs a CUDA graph.
_MOSAIC_CENTRE = (0.25, 0.75)  # As fractions of the crop's sides.
_MOST_BYTES_HELD = 2**30
_THREADS = 8

Objects = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class BoxSettings(ImageSettings):
    """docs/rotated.md and docs/detection.md say what each means."""

    NEUTRAL_OPTIONS: ClassVar = {"backbone": None}
    UNRECORDED: ClassVar = {**ImageSettings.UNRECORDED, "long_side": None}
    NO_AUGMENTATION: ClassVar = {
        "scale": (1, 1),
        "flip": False,
        "rotate90": False,
        "colour_jitter": 0,
        "mosaic": 0,
        "mixup": 0,
    }

    batch_size: int = setting(4, min=1, inference=True)
    lr: float = setting(4e-4, above=0)
    warmup: float = setting(0.1, min=0, max=1)
    clip_norm: float | None = setting(10, above=0)

    crop: tuple[int, int] | None = setting(None, min=STRIDE, fitted=True)
    scale: tuple[float, float] = setting((0.8, 1.25), above=0)
    flip: bool = True
    rotate90: bool = True
    colour_jitter: float = setting(0.2, min=0, max=1)
    mosaic: float = setting(0.0, min=0, max=1)
    mixup: float = setting(0.0, min=0, max=1)
    close_mosaic: float = setting(0.1, min=0, max=1)

    long_side: Literal["auto"] | int | None = setting("auto", min=STRIDE, inference=True, fitted=True)
    resize: Literal["auto"] | float = setting("auto", min=0.01, max=8, inference=True, fitted=True)
    tile: int | None = setting(1024, min=64, inference=True)
    overlap: float = setting(0.25, min=0.05, max=0.75, inference=True)
    score_threshold: float = setting(0.05, min=0, max=1, inference=True)
    nms_threshold: float = setting(0.1, min=0, max=1, inference=True)
    draw_threshold: float = setting(0.3, min=0, max=1, inference=True)

    @property
    def fixed_side(self) -> float | None:
        """The longer side that the network sees every image with, if there is one."""
        return self.long_side * self.factor if isinstance(self.long_side, int) else None

    @property
    def factor(self) -> float:
        """By how much the network sees images enlarged, after `long_side`."""
        return 1.0 if self.resize == "auto" else self.resize

    def factor_for(self, size: Sequence[int]) -> float:
        """From the pixels of an image of this (height, width) to the network's."""
        return self.fixed_side / max(size[:2]) if self.fixed_side else self.factor

    def mixed_steps(self, steps: int) -> int:
        """How many of a run's `steps` come before mosaic and mixup are turned off."""
        return steps - round(self.close_mosaic * steps)


class _Decoded(dict[Path, np.ndarray]):
    """A small dataset's images, which forked workers share. Others get none, rather than a copy each."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def fill(self, source: Source) -> None:
        bands = source.dataset._bands
        files = {one._image: one for one in source.samples if isinstance(one._image, Path)}
        pixels = sum(math.prod(one.size) for one in files.values())
        if pixels * bands.count * bands.dtype.itemsize <= _MOST_BYTES_HELD:
            with ThreadPoolExecutor(_THREADS) as pool:
                images = pool.map(lambda one: retrying(getattr, one, "image"), files.values())
                self.update(zip(files, images, strict=True))


class BoxData(TrainingData):
    """An epoch takes one crop of a small image, and as many of a large one as cover it."""

    def __init__(self, source: Source, settings: BoxSettings) -> None:
        assert settings.crop
        self._source, self._settings, self._size = source, settings, settings.crop
        self._bands = source.dataset._bands
        self._sites: list[Site] = []
        for sample in source.samples:
            height, width = (max(round(side / settings.factor_for(sample.size)), 1) for side in self._size)
            self._sites += plan_sites([sample._learnt()], window=(height, width))
        # The four parts of a mosaic are each a fraction of a crop, but each is aimed at an object.
        images = 1 + bool(settings.mosaic) + bool(settings.mixup)
        needed = min(images * max(len(sample.labels) for sample in source.samples), _MOST_ROWS_UNNEEDED)
        self._least_rows = 1 << max(needed - 1, 0).bit_length()
        self._decoded = _Decoded()
        if settings.mosaic and settings.decoded_cache and not source.transform:
            self._decoded.fill(source)  # Decoding four files would take half of a mosaic's time.

    def __len__(self) -> int:
        return len(self._sites)

    def name(self, index: int) -> str:
        return self._sites[index].sample.name

    def at_step(self, step: int, settings: Settings) -> TrainingData:
        own = self._settings
        if not (own.mosaic or own.mixup) or step < own.mixed_steps(settings.total_steps(len(self))):
            return self
        plain = copy(self)
        plain._settings = replace(own, mosaic=0, mixup=0)
        return plain

    def batch(self, draws: Sequence[Draw]) -> Batch:
        """Images are `(N, H, W, bands)`, boxes `(N, G, 4 or 5)` and labels `(N, G)`, with -1 for padding."""
        images = np.empty((len(draws), *self._size, self._bands.count), self._bands.dtype)
        objects = [self._transform(*draw, out=image) for draw, image in zip(draws, images, strict=True)]
        boxes, labels = zip(*objects, strict=True)
        return {
            "images": torch.from_numpy(images),
            "boxes": padded(boxes, self._least_rows, 0).float(),
            "labels": padded(labels, self._least_rows, -1),
        }

    def _transform(self, index: int, rng: np.random.Generator, out: np.ndarray) -> Objects:
        """Nothing is drawn for what is turned off, so that runs from before it resume exactly."""
        settings = self._settings
        is_mosaic = settings.mosaic and rng.random() < settings.mosaic
        parts = self._mosaic(index, rng, out) if is_mosaic else [self._crop(index, rng, out)]
        if settings.mixup and rng.random() < settings.mixup:
            parts.append(self._crop(int(rng.integers(len(self))), rng, other := np.empty_like(out)))
            rows = out.reshape(len(out), -1)  # OpenCV limits the number of bands.
            cv2.addWeighted(rows, 0.5, other.reshape(rows.shape), 0.5, 0, dst=rows)
        if self._bands.is_rgb:
            jitter_colours(out, rng, settings.colour_jitter)
        else:
            jitter_bands(out, rng, settings.colour_jitter, settings.mean, settings.std)
        boxes, labels = map(np.concatenate, zip(*parts, strict=True))
        return boxes, labels

    def _mosaic(self, index: int, rng: np.random.Generator, out: np.ndarray) -> list[Objects]:
        """Four crops that meet at a random point. Each is warped straight into its part of `out`."""
        cuts = (pairwise((0, round(side * rng.uniform(*_MOSAIC_CENTRE)), side)) for side in self._size)
        indices, parts = rng.permutation([index, *rng.integers(len(self), size=3)]), []
        for own, ((top, bottom), (left, right)) in zip(indices, product(*cuts), strict=True):
            boxes, labels = self._crop(own, rng, out[top:bottom, left:right])
            boxes += (left, top, left, top) if boxes.shape[1] == 4 else (left, top, 0, 0, 0)
            parts.append((boxes, labels))
        return parts

    def _crop(self, index: int, rng: np.random.Generator, out: np.ndarray) -> Objects:
        settings, site = self._settings, self._sites[index]
        if self._source.transform:
            sample = self._source.transformed(site.sample, rng, site.sample.name)._learnt()
            same_objects = len(sample.labels) == len(site.sample.labels)
            site = Site(sample, site.members if same_objects else np.arange(len(sample.labels)))
            image = Windows.of(sample.image, self._bands)
        elif isinstance(file := site.sample._image, Path) and file in self._decoded:
            image = Windows.of(self._decoded[file], self._bands)
        else:
            with self._source.seeded(rng):
                image = site.sample.windows()
        factor = settings.factor_for(site.sample.size)
        return random_crop(
            image,
            site,
            rng,
            scale=(settings.scale[0] * factor, settings.scale[1] * factor),
            flip=settings.flip,
            rotate90=settings.rotate90,
            rotate_probability=getattr(settings, "rotate_probability", 0),
            out=out,
        )
