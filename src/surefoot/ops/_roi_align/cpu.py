"""Rotated RoIAlign on the CPU, over channels-last maps so that the inner loops are vectors."""

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.faults import record_fault
from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._roi_align import plan as fields
from surefoot.ops._roi_align.plan import FARTHEST, SPARE_CELLS, Sampling

_CHANNELS_A_BLOCK = 16


@np.errstate(all="ignore")
def make_plan(
    features: list[Tensor],
    rois: Tensor,
    levels: Tensor | None,
    sampling: Sampling,
    plan: Tensor,
    record: Tensor,
) -> None:
    image, cx, cy, w, h, theta = rois.detach().double().numpy().T
    if levels is None:
        level = np.zeros(len(rois))
        for scale in sampling.scales[1:]:
            level += w * h * scale * scale >= sampling.canonical_cells**2
    else:
        level = levels.double().numpy()
    values = np.stack([image, cx, cy, w, h, theta, level], axis=1)
    bad = ~np.isfinite(values)
    bad[:, 0] |= (image < 0) | (image >= len(features[0])) | (image != np.floor(image))
    bad[:, 3:5] |= values[:, 3:5] < 0
    bad[:, 6] |= (level < 0) | (level >= len(features))
    index = np.where(bad[:, 6], 0, level).astype(np.int64)
    scales = np.array(sampling.scales)[index]
    if sampling.ratio == 0:
        longest = np.array([maps.shape[2] + maps.shape[3] + SPARE_CELLS for maps in features])[index]
        bad[:, 3:5] |= values[:, 3:5] * scales[:, None] > longest[:, None]
    record_fault(record, bad, values.view(np.int64))

    shift, least = (0.5, 0) if sampling.aligned else (0, 1)
    x, y = ((centre * scales - shift).clip(-FARTHEST, FARTHEST) for centre in (cx, cy))
    w, h = ((side * scales).clip(least, FARTHEST) for side in (w, h))
    cos, sin = np.cos(theta), np.sin(theta)
    across, down = (
        np.full_like(side, sampling.ratio) if sampling.ratio else np.ceil(side / bins)
        for side, bins in ((w, sampling.width), (h, sampling.height))
    )
    steps = w / np.maximum(across * sampling.width, 1), h / np.maximum(down * sampling.height, 1)
    reaches = (w * abs(cos) + h * abs(sin)) / 2, (w * abs(sin) + h * abs(cos)) / 2
    plan.numpy()[:] = np.where(
        bad.any(axis=1), 0, [x, y, cos, sin, *steps, across, down, image, level, *reaches]
    )


def pool(features: list[Tensor], plan: Tensor, pooled: Tensor, ratio: int) -> None:
    count, channels, height, width = pooled.shape
    sums = plan.new_zeros(count, height, width, channels)
    for level, maps in enumerate(features):
        rows, samples = _rows_on(level, plan, height * width)
        if len(rows):
            arguments = (rows, plan.numpy(), _channels_last(maps, plan.dtype), sums.numpy())
            parallel_for(_pool, len(rows), *arguments, nanoseconds_each=samples / len(rows) * (20 + channels))
    pooled.copy_(sums.permute(0, 3, 1, 2))


def pool_backward(gradient: Tensor, plan: Tensor, results: list[Tensor]) -> None:
    """Threads share out the channels, so every sum runs in the RoIs' order however many there are."""
    _, channels, height, width = gradient.shape
    incoming = _channels_last(gradient, plan.dtype)
    for level, result in enumerate(results):
        rows, samples = _rows_on(level, plan, height * width)
        target = result.permute(0, 2, 3, 1)
        in_place = target.is_contiguous() and target.dtype == plan.dtype
        sums = target.zero_() if in_place else plan.new_zeros(target.shape)
        parallel_for(
            _spread,
            -(-channels // _CHANNELS_A_BLOCK),
            *(rows, plan.numpy(), incoming, sums.numpy()),
            nanoseconds_each=samples * _CHANNELS_A_BLOCK,
        )
        if not in_place:
            result.copy_(sums.permute(0, 3, 1, 2))


def _rows_on(level: int, plan: Tensor, bins: int) -> tuple[np.ndarray, float]:
    """The RoIs that sample one level, and their samples in all."""
    table = plan.numpy()
    samples = table[fields.ACROSS] * table[fields.DOWN] * (table[fields.LEVEL] == level)
    return np.flatnonzero(samples), float(samples.sum()) * bins


def _channels_last(maps: Tensor, dtype: torch.dtype) -> np.ndarray:
    return maps.detach().contiguous(memory_format=torch.channels_last).to(dtype).permute(0, 2, 3, 1).numpy()


@cpu_kernel
def _taps(roi: np.ndarray, i: int, j: int, bins: tuple, size: tuple) -> tuple:
    """Sample `(i, j)` of a RoI: whether it counts, its two rows and two columns, and their four weights."""
    across, down = np.float64(roi[fields.ACROSS]), np.float64(roi[fields.DOWN])
    u = (j + 0.5 - across * bins[1] / 2) * roi[fields.STEP_ACROSS]
    v = (i + 0.5 - down * bins[0] / 2) * roi[fields.STEP_DOWN]
    x = roi[fields.X] + u * roi[fields.COS] - v * roi[fields.SIN]
    y = roi[fields.Y] + u * roi[fields.SIN] + v * roi[fields.COS]
    near = -1 <= x <= size[1] and -1 <= y <= size[0]
    x, y = min(max(x, 0), size[1] - 1), min(max(y, 0), size[0] - 1)
    top, left = int(y), int(x)
    lower, after, share = y - top, x - left, 1 / (across * down)
    real = roi.dtype.type
    weights = (
        real((1 - lower) * (1 - after) * share),
        real((1 - lower) * after * share),
        real(lower * (1 - after) * share),
        real(lower * after * share),
    )
    return near, (top, min(top + 1, size[0] - 1)), (left, min(left + 1, size[1] - 1)), weights


@cpu_kernel
def _pool(
    start: int, stop: int, rows: np.ndarray, plan: np.ndarray, maps: np.ndarray, sums: np.ndarray
) -> None:
    for row in rows[start:stop]:
        roi = plan[:, row]
        image, across, down = maps[int(roi[fields.IMAGE])], int(roi[fields.ACROSS]), int(roi[fields.DOWN])
        for i in range(sums.shape[1] * down):
            for j in range(sums.shape[2] * across):
                near, ys, xs, weights = _taps(roi, i, j, sums.shape[1:3], maps.shape[1:3])
                if near:
                    total = sums[row, i // down, j // across]
                    a, b, c, d = (
                        image[ys[0], xs[0]],
                        image[ys[0], xs[1]],
                        image[ys[1], xs[0]],
                        image[ys[1], xs[1]],
                    )
                    for k in range(len(total)):
                        total[k] += (
                            weights[0] * a[k] + weights[1] * b[k] + weights[2] * c[k] + weights[3] * d[k]
                        )


@cpu_kernel
def _spread(
    start: int, stop: int, rows: np.ndarray, plan: np.ndarray, gradient: np.ndarray, sums: np.ndarray
) -> None:
    first, last = start * _CHANNELS_A_BLOCK, stop * _CHANNELS_A_BLOCK
    for row in rows:
        roi = plan[:, row]
        image, across, down = sums[int(roi[fields.IMAGE])], int(roi[fields.ACROSS]), int(roi[fields.DOWN])
        for i in range(gradient.shape[1] * down):
            for j in range(gradient.shape[2] * across):
                near, ys, xs, weights = _taps(roi, i, j, gradient.shape[1:3], sums.shape[1:3])
                if near:
                    incoming = gradient[row, i // down, j // across, first:last]
                    for tap in range(4):
                        total, weight = image[ys[tap // 2], xs[tap % 2], first:last], weights[tap]
                        for k in range(len(total)):
                            total[k] += weight * incoming[k]
