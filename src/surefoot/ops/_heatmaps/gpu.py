"""Heatmaps in Triton. A program draws one peak, and a maximum does not depend on their order."""

import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel


def draw(peaks: Tensor, maps: Tensor) -> None:
    _draw.launch(peaks.shape[:2].numel(), peaks, maps, peaks.shape[1], *maps.shape[1:], BLOCK=128)


@Kernel
def _draw(
    peaks: tl.tensor, maps: tl.tensor,
    count: tl.int64, height: tl.int64, width: tl.int64, classes: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    peak = tl.program_id(0).to(tl.int64)
    y, x = tl.load(peaks + 4 * peak).to(tl.int64), tl.load(peaks + 4 * peak + 1).to(tl.int64)
    label, radius = tl.load(peaks + 4 * peak + 2), tl.load(peaks + 4 * peak + 3).to(tl.int64)
    if (y < 0) | (y >= height) | (x < 0) | (x >= width) | (label < 0) | (label >= classes) | (radius < 0):
        return
    top, left = tl.maximum(y - radius, 0), tl.maximum(x - radius, 0)
    columns = tl.minimum(x + radius + 1, width) - left
    area, side = (tl.minimum(y + radius + 1, height) - top) * columns, (2 * radius + 1).to(tl.float32)
    first = tl.zeros([], tl.int64)
    while first < area:
        place = first + tl.arange(0, BLOCK)
        row, column = top + place // columns, left + place % columns
        squared = ((row - y) * (row - y) + (column - x) * (column - x)).to(tl.float32)
        target = maps + ((peak // count * height + row) * width + column) * classes + label
        tl.atomic_max(target, tl.exp(-18 * squared / (side * side)), place < area, sem="relaxed")
        first += BLOCK
