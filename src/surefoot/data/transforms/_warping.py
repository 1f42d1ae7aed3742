"""Affine maps of pixels. (x, y), which is whole at their corners, goes to `linear @ (x, y) + shift`."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from surefoot.data._bands import in_fours, resized

UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def seen_window(
    size: Sequence[int], linear: np.ndarray, shift: np.ndarray, out_size: Sequence[int]
) -> tuple[tuple[slice, slice], np.ndarray]:
    """The rows and columns that a result of `out_size` is made from, and the (x, y) of the first."""
    seen = (UNIT_SQUARE * out_size[1::-1] - shift) @ np.linalg.inv(linear).T
    margin = 2 / min(math.hypot(*linear[:, 0]), 1)
    start, stop = np.clip([seen.min(0) - margin, seen.max(0) + margin], 0, size[1::-1]).astype(int)
    return (slice(start[1], stop[1]), slice(start[0], stop[0])), start


def warp_image(
    pixels: np.ndarray, linear: np.ndarray, shift: np.ndarray, padding: Sequence[float], out: np.ndarray
) -> None:
    if (factor := math.hypot(*linear[:, 0])) < 0.5:  # bilinear sampling would skip pixels
        sides = np.array(pixels.shape[1::-1])
        reduced = np.ceil(sides * factor).astype(int)
        pixels = resized(pixels, reduced.tolist(), interpolation=cv2.INTER_AREA)
        linear = linear * sides / reduced
    matrix, size = _matrix(linear, shift), out.shape[1::-1]
    if out.dtype == np.uint8:
        cv2.warpAffine(pixels, matrix, size, dst=out, borderValue=padding)
    else:
        out[...] = in_fours(
            lambda part, own: cv2.warpAffine(part, matrix, size, borderValue=padding[own]), pixels
        )


def warp_labels(
    labels: np.ndarray, linear: np.ndarray, shift: np.ndarray, ignore_index: int, out: np.ndarray
) -> None:
    labels, matrix = labels.astype(out.dtype, copy=False), _matrix(linear, shift)
    cv2.warpAffine(labels, matrix, out.shape[::-1], out, cv2.INTER_NEAREST, borderValue=[ignore_index])


def _matrix(linear: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """OpenCV puts whole coordinates at the centres of pixels."""
    return np.column_stack([linear, shift + linear.sum(1) / 2 - 0.5])
