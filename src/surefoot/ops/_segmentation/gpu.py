"""The segmentation operators on a GPU: how the work is cut into tiles."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot._runtime.launch import blocks, power_of_two
from surefoot._runtime.layout import is_channels_last
from surefoot.ops._resize.axis import Axis
from surefoot.ops._segmentation import gpu_backward, gpu_forward, gpu_terms
from surefoot.ops._segmentation.terms import Factors, Terms

_THREADS = 128
_THREADS_TO_FILL_A_GPU = 100_000


class _Tiling(NamedTuple):
    programs: int
    geometry: tuple[int, ...]
    options: dict[str, Any]


def find_bad_labels(target: Tensor, classes: int, ignore_index: int, record: Tensor) -> None:
    count = target.numel()
    gpu_forward.find_bad_labels.launch(
        blocks(count, 4096), target, record, count, classes, ignore_index, BLOCK=4096, warps=8
    )


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    align_corners: bool,
    dropped_up_to: float,
    loss: Tensor,
    accuracy: Tensor,
    total_weight: Tensor,
    normalizers: Tensor,
    pixel_losses: Tensor | None,
) -> None:
    programs, geometry, options = _scan(logits.shape, target.shape, is_channels_last(logits), align_corners)
    sums = normalizers.new_empty(programs * 4)
    pointers = (logits, target, weight, normalizers, pixel_losses, sums)
    gpu_forward.cross_entropy.launch(programs, *pointers, ignore_index, dropped_up_to, *geometry, **options)
    gpu_forward.finish_means.launch(1, sums, loss, accuracy, total_weight, programs, BLOCK=4096, warps=32)


def class_sums(logits: Tensor, target: Tensor, align_corners: bool, normalizers: Tensor) -> Tensor:
    classes = logits.shape[1]
    tiles, geometry, options = _descent(logits.shape, target.shape, is_channels_last(logits), align_corners)
    sums = normalizers.new_empty((tiles, 3, classes))
    programs = tiles * blocks(classes, options["CLASSES"])
    gpu_terms.class_sums.launch(programs, logits, target, normalizers, sums, *geometry, **options)
    return sums.sum(0, dtype=torch.float64)


def pixel_terms(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    align_corners: bool,
    normalizers: Tensor,
    pixel_losses: Tensor,
    divisor: Tensor,
    slopes: Tensor | None,
    terms: Terms,
    factors: Factors,
) -> Tensor:
    programs, geometry, options = _scan(logits.shape, target.shape, is_channels_last(logits), align_corners)
    sums = normalizers.new_empty(programs)
    pointers = (logits, target, weight, normalizers, pixel_losses, divisor, slopes, *factors[:3], sums)
    scalars = (terms.ce, terms.focal, terms.label_smoothing, terms.focal_gamma)
    gpu_terms.pixel_terms.launch(programs, *pointers, *scalars, *geometry, **options)
    return sums.sum()


def gradient(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    align_corners: bool,
    normalizers: Tensor,
    divisor: Tensor | None,
    factors: Factors | None,
    result: Tensor,
) -> None:
    shapes = (logits.shape, target.shape, is_channels_last(logits), align_corners)
    programs, geometry, options = _walk(*shapes, factors is not None)
    pointers = (logits, target, weight, normalizers, divisor, *(factors or (None,) * 4), result)
    gpu_backward.loss_gradient.launch(programs, *pointers, *geometry, **options)


def scale(gradient: Tensor, factor: Tensor, result: Tensor) -> None:
    count = gradient.numel()
    gpu_backward.scale_gradient.launch(
        blocks(count, 2048), gradient, factor, result, count, BLOCK=2048, warps=8
    )


def argmax(logits: Tensor, align_corners: bool, labels: Tensor) -> None:
    programs, geometry, options = _scan(logits.shape, labels.shape, is_channels_last(logits), align_corners)
    gpu_forward.argmax.launch(programs, logits, labels, *geometry, **options)


def confusion_matrix(
    logits: Tensor, target: Tensor, ignore_index: int, align_corners: bool, matrix: Tensor
) -> None:
    programs, geometry, options = _scan(logits.shape, target.shape, is_channels_last(logits), align_corners)
    gpu_forward.confusion_matrix.launch(programs, logits, target, matrix, ignore_index, *geometry, **options)


@lru_cache
def _scan(logits: torch.Size, labels: torch.Size, channels_last: bool, align_corners: bool) -> _Tiling:
    """A thread takes a few output pixels of one column, and every `lanes`-th class."""
    images, classes, h, w = logits
    rows, columns = Axis.between(h, labels[1], align_corners), Axis.between(w, labels[2], align_corners)
    # With little enlargement a warp's pixels lie in many cache lines, unless it also spans classes.
    lanes = 4 if channels_last and columns.widest_cell <= 2 and classes >= 64 else 1
    tall, wide = power_of_two(rows.widest_cell, most=8), _THREADS // lanes
    bands = blocks(rows.widest_cell, tall)
    return _Tiling(
        images * (h + 1) * bands * blocks(columns.output, wide),
        (classes, *rows, *columns, bands),
        {"CHANNELS_LAST": channels_last, "ROWS": tall, "COLUMNS": wide, "LANES": lanes, "registers": 64},
    )


@lru_cache
def _walk(
    logits: torch.Size, labels: torch.Size, channels_last: bool, align_corners: bool, has_factors: bool
) -> _Tiling:
    """A thread walks down a band of source pixels with its `own` classes; `lanes` threads share a column."""
    images, classes, h, w = logits
    rows, columns = Axis.between(h, labels[1], align_corners), Axis.between(w, labels[2], align_corners)
    own = 8 if classes >= 32 else 4
    # Threads that share a column share its pixels' loads, which are far apart when cells are wide.
    lanes = 4 if classes >= 32 and (channels_last or has_factors or columns.widest_cell > 8) else 1
    # Each band repeats one row of cells, so bands are as tall as still fills the GPU.
    threads = h * images * (w + 1) * blocks(classes, own)
    band_rows = min(max(threads // _THREADS_TO_FILL_A_GPU, 2), 16)
    if min(rows.widest_cell, columns.widest_cell) > 16 and 2 * threads < _THREADS_TO_FILL_A_GPU:
        own, lanes, band_rows = 2, 4, 1  # Few cells, and large ones.
    strips = blocks(images * (w + 1) - 1, _THREADS // lanes - 1)
    return _Tiling(
        blocks(h, band_rows) * strips * blocks(classes, own * lanes),
        (images, classes, *rows, *columns, columns.widest_cell, band_rows, strips),
        {
            "CHANNELS_LAST": channels_last,
            "CLASSES": own,
            "THREADS": _THREADS,
            "LANES": lanes,
            "UNROLL": power_of_two(columns.widest_cell, most=2 if has_factors else 4),
            "registers": 128,
        },
    )


@lru_cache
def _descent(logits: torch.Size, labels: torch.Size, channels_last: bool, align_corners: bool) -> _Tiling:
    """Counts tiles. Each takes a program for every few classes, and has a band of rows."""
    images, classes, h, w = logits
    rows, columns = Axis.between(h, labels[1], align_corners), Axis.between(w, labels[2], align_corners)
    band_cells = max(min(128 // rows.widest_cell, 32), 1)
    return _Tiling(
        images * blocks(h + 1, band_cells) * blocks(columns.output, _THREADS),
        (classes, *rows, *columns, band_cells),
        {
            "CHANNELS_LAST": channels_last,
            "CLASSES": 8 if classes >= 32 else 4,
            "COLUMNS": _THREADS,
            "UNROLL": power_of_two(rows.widest_cell, most=8),
        },
    )
