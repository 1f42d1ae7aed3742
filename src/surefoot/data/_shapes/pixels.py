"""Shapes that are given as pixels: COCO's run lengths and LabelMe's small masks."""

import base64
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from surefoot.data._io.images import MAX_PIXELS
from surefoot.data._shapes import Shape
from surefoot.errors import InputError

_RLE_FORM = "A run-length mask is {'size': [height, width], 'counts': ...}, and its counts cover every pixel."
_DIGITS = 7  # of five bits, in a compressed count


def run_lengths(rle: Mapping[str, Any]) -> tuple[np.ndarray, tuple[int, int]]:
    """Checked counts, of background first and down each column, and the (height, width).

    pycocotools trusts its input, and would write past its buffer.
    """
    size, counts = rle.get("size"), rle.get("counts")
    if not (
        isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
    ):
        raise InputError(f"its mask's size, {str(size)[:40]}, is not a height and a width", hint=_RLE_FORM)
    if (pixels := size[0] * size[1]) > MAX_PIXELS:
        raise InputError(f"its mask has more than the limit of {MAX_PIXELS:,} pixels")
    if isinstance(counts, str):
        runs = _unpacked(counts)
    else:
        is_whole = isinstance(counts, list) and all(type(one) is int and 0 <= one <= pixels for one in counts)
        runs = np.array(counts, np.int64) if is_whole else None
    if runs is None or runs.sum() != pixels or not 0 <= runs.min() <= runs.max() <= pixels:
        raise InputError(f"its mask's counts do not add up to {size[1]}x{size[0]} pixels", hint=_RLE_FORM)
    return runs, (size[0], size[1])


def _unpacked(text: str) -> np.ndarray | None:
    """Each character has five bits of a signed number, lowest first, and one that says that more follow."""
    codes = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] > 31:
        return None
    ends = np.flatnonzero(codes < 32)
    if (digits := np.diff(ends, prepend=-1)).max() > _DIGITS:
        return None
    starts = ends + 1 - digits
    counts = np.add.reduceat(codes % 32 << 5 * (np.arange(len(codes)) - starts.repeat(digits)), starts)
    counts -= codes[ends] // 16 << 5 * digits
    for first in (1, 2):  # From the fourth on, each is given as its difference from the last but one.
        counts[first::2] = counts[first::2].cumsum()
    return counts


def small_mask(shape: Shape) -> np.ndarray:
    """The bool pixels of LabelMe's "mask", whose first point is their top left corner."""
    try:
        content = np.frombuffer(base64.b64decode(shape.record["mask"]), np.uint8)
        pixels = cv2.imdecode(content, cv2.IMREAD_GRAYSCALE)
    except (ValueError, KeyError, TypeError, cv2.error):
        pixels = None
    if pixels is None:
        raise InputError("its 'mask' is not a readable image")
    return pixels > 0


def outline_of_mask(shape: Shape) -> np.ndarray:
    """`(K, 2)` points with the convex hull of an "rle" or a "mask". An empty one gives a single point."""
    if shape.kind == "mask":
        mask = small_mask(shape)
        columns = np.flatnonzero(mask.any(0))
        tops, bottoms = mask.argmax(0)[columns], len(mask) - mask[::-1].argmax(0)[columns]
        left, top = shape.parts[0][0].round()
        x, y = np.tile(columns, 2) + left, np.concatenate([tops, bottoms]) + top
    else:
        counts, (height, _) = run_lengths(shape.record["segmentation"])
        ends, filled = counts.cumsum()[1::2], counts[1::2] > 0
        (first, top), (last, bottom) = (
            np.divmod((ends - counts[1::2])[filled], height),
            np.divmod(ends[filled] - 1, height),
        )
        wraps = last > first  # Such a run reaches the bottom and the top of the image.
        x = np.concatenate([first, last, first[wraps], last[wraps] - 1, first[wraps] + 1, last[wraps]])
        y = np.concatenate([top, bottom + 1, np.repeat([height, height, 0, 0], wraps.sum())])
    points = np.concatenate([np.column_stack([x, y]), np.column_stack([x + 1, y])]).astype(np.float64)
    return points if len(points) else np.zeros((1, 2))
