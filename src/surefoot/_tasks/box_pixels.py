"""The pixels of detectors' training crops: painted by OpenCV, or described for one kernel on the GPU."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from surefoot._engine.loader import Batch
from surefoot._engine.retry import retrying
from surefoot.data._bands import Bands, Windows
from surefoot.data._io.images import PAD_COLOUR
from surefoot.data._rotated.dataset import BoxSample
from surefoot.data.transforms._basic import colour_maps
from surefoot.data.transforms._rotated import Moved, View, warp_view
from surefoot.ops._mosaic import mosaic

_THREADS = 8
_MOST_CROPS_SENT = 4  # The pixels of a larger image would take longer to send than to warp.
_MOST_TAPS = 16


class Part(NamedTuple):
    """A view at the (x, y) `corner` of one of a batch's crops. One that `blends` is half of the whole crop.

    `image` is a number if it is held on the GPU: its first byte there.
    """

    crop: int
    corner: tuple[int, int]
    blends: bool
    view: View
    image: Any


def decoded(samples: Iterable[BoxSample]) -> Iterator[np.ndarray]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        yield from pool.map(lambda one: retrying(getattr, one, "image"), samples)
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the queue.


def hold(files: Mapping[Path, BoxSample], device: torch.device) -> tuple[Tensor, dict[Path, int]]:
    """RGB images, one after another on the device, and where each starts."""
    *starts, total = accumulate((3 * math.prod(one.size) for one in files.values()), initial=0)
    held = torch.empty(total, dtype=torch.uint8, device=device)
    for start, image in zip(starts, decoded(files.values()), strict=True):
        held[start : start + image.size].copy_(torch.from_numpy(image.flatten()), non_blocking=True)
    return held, dict(zip(files, starts, strict=True))


def painted(
    parts: Sequence[Part], shifts: np.ndarray, moved: Moved, shape: tuple[int, int, int], bands: Bands
) -> tuple[np.ndarray, np.ndarray]:
    """The crops, and which of the objects are not on nodata."""
    images, kept = np.empty((*shape, bands.count), bands.dtype), []
    for place, (crop, (left, top), blends, view, image) in enumerate(parts):
        whole, (width, height) = images[crop], view.sides
        out = np.empty_like(whole) if blends else whole[top : top + height, left : left + width]
        kept.append(warp_view(image, view, shifts[place], moved.rows[moved.views == place], out))
        if blends:
            rows = whole.reshape(height, -1)  # OpenCV limits the number of bands.
            cv2.addWeighted(rows, 0.5, out.reshape(rows.shape), 0.5, 0, dst=rows)
    return images, np.concatenate(kept)


def instructions(
    parts: Sequence[Part], shifts: np.ndarray, rngs: Sequence[np.random.Generator], jitter: float, most: int
) -> Batch:
    """The arguments of `mosaic`, for crops of at `most` so many parts. "pixels" is empty if all are held."""
    crops, corners, blends, views, images = zip(*parts, strict=True)
    _, sides, linears, *_ = zip(*views, strict=True)
    inverse = np.linalg.inv(linears)
    matrices = np.concatenate([inverse, -inverse @ shifts[..., None]], 2).reshape(-1, 6)
    steps = np.hypot(*inverse[:, 0].T)
    taps = np.where(steps > 2, np.ceil(steps).clip(max=_MOST_TAPS), 1)  # Or it would skip pixels.

    sent, sources, end = [np.empty(0, np.uint8)], [], 0
    known: dict[int, tuple[int, ...]] = {}
    limit = _MOST_CROPS_SENT * np.add(corners, sides).max(0).prod()
    for place, (view, image) in enumerate(zip(views, images, strict=True)):
        if not isinstance(image, Windows):
            sources.append((image, *view.sample.size))
            continue
        if id(image) in known:
            sources.append(known[id(image)])
            continue
        if math.prod(view.sample.size) <= limit:
            pixels, known[id(image)] = image[:, :], (end, *view.sample.size)
        else:
            pixels = np.empty((*view.sides[::-1], 3), np.uint8)
            warp_view(image, view, shifts[place], np.empty(0, int), pixels)
            matrices[place], taps[place] = (1, 0, 0, 0, 1, 0), 1
        sources.append((end, *pixels.shape[:2]))
        sent.append(pixels.ravel())
        end += pixels.size

    weights = np.where(np.bincount(crops, blends), 0.5, 1)[list(crops)]
    table = np.zeros((len(rngs), most, 15))
    rows = np.column_stack([corners, np.add(corners, sides), weights, sources, taps, matrices])
    table[crops, np.arange(len(parts)) - np.searchsorted(crops, crops)] = rows
    colours = colour_maps(np.array([rng.uniform(1 - jitter, 1 + jitter, 3) for rng in rngs]))
    arrays = {"pixels": np.concatenate(sent), "parts": table, "colours": colours.astype(np.float32)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def finished(batch: Batch, held: Tensor | None, size: tuple[int, int], device: torch.device) -> Batch:
    """With images in place of their `instructions`."""
    parts, colours = (batch[name].to(device, non_blocking=True) for name in ("parts", "colours"))
    pixels = batch["pixels"].to(device, non_blocking=True) if held is None else held
    images = mosaic(pixels, parts, colours, size, PAD_COLOUR)
    return {"images": images, "boxes": batch["boxes"], "labels": batch["labels"]}
