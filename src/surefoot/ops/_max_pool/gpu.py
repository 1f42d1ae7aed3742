"""Channels-last max pooling in Triton. A thread takes a vector of channels at a pixel of the smaller map."""

from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import blocks
from surefoot._runtime.rehearsed import RehearsedKernel

_BLOCK = 128


def pool(features: Tensor, maxima: Tensor, places: Tensor) -> None:
    _launch(_pool, features, maxima, places)


def pool_backward(gradient: Tensor, places: Tensor, result: Tensor) -> None:
    _launch(_pool_backward, result, gradient, places)


def _launch(kernel: RehearsedKernel, large: Tensor, small: Tensor, places: Tensor) -> None:
    images, channels, height, width = small.shape
    vector = gcd(channels, 16 // small.element_size())
    programs = images * height * blocks(width * channels // vector, _BLOCK)
    sizes = (channels // vector, *large.shape[2:], height, width)
    kernel.launch(programs, large, small, places, *sizes, VECTOR=vector, BLOCK=_BLOCK)


@triton.jit
def _place(
    vectors: tl.tensor, height: tl.tensor, width: tl.tensor, VECTOR: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The image, row, column and channels."""
    runs = (width * vectors + BLOCK - 1) // BLOCK
    line, along = tl.program_id(0) // runs, tl.program_id(0) % runs * BLOCK + tl.arange(0, BLOCK)[:, None]
    c = along % vectors * VECTOR + tl.arange(0, VECTOR)[None, :]
    return (line // height).to(tl.int64), line % height, along // vectors, c


@RehearsedKernel
def _pool(
    features: tl.tensor, maxima: tl.tensor, places: tl.tensor, vectors: tl.int32, large_height: tl.int32,
    large_width: tl.int32, height: tl.int32, width: tl.int32, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image, y, x, c = _place(vectors, height, width, VECTOR, BLOCK)
    real: tl.constexpr = tl.float64 if maxima.dtype.element_ty == tl.float64 else tl.float32
    best, where = tl.full([BLOCK, VECTOR], float("-inf"), real), tl.zeros([BLOCK, VECTOR], tl.int32)
    for place in tl.static_range(9):
        row, column = 2 * y - 1 + place // 3, 2 * x - 1 + place % 3
        inside = (row >= 0) & (row < large_height) & (column >= 0) & (column < large_width)
        at = ((image * large_height + row) * large_width + column) * vectors * VECTOR + c
        value = tl.load(features + at, inside, float("-inf")).to(real)
        is_better = (value > best) | (value != value)
        best, where = tl.where(is_better, value, best), tl.where(is_better, place, where)
    at = ((image * height + y) * width + x) * vectors * VECTOR + c
    tl.store(maxima + at, best, x < width)
    tl.store(places + at, where, x < width)


@RehearsedKernel
def _pool_backward(
    result: tl.tensor, gradient: tl.tensor, places: tl.tensor, vectors: tl.int32, large_height: tl.int32,
    large_width: tl.int32, height: tl.int32, width: tl.int32, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Four windows reach the 2 x 2 pixels from the centre of the first."""
    image, y, x, c = _place(vectors, height, width, VECTOR, BLOCK)
    real: tl.constexpr = tl.float64 if result.dtype.element_ty == tl.float64 else tl.float32
    windows: tl.tuple = ()
    for window in tl.static_range(4):
        inside = (y + window // 2 < height) & (x + window % 2 < width)
        at = ((image * height + y + window // 2) * width + x + window % 2) * vectors * VECTOR + c
        windows += (tl.load(gradient + at, inside, 0.0).to(real), tl.load(places + at, inside, 0))
    for i in tl.static_range(2):
        for j in tl.static_range(2):
            total = tl.zeros([BLOCK, VECTOR], real)
            for down in tl.static_range(i + 1):
                for across in tl.static_range(j + 1):
                    is_here = (
                        windows[4 * down + 2 * across + 1] == (1 + i - 2 * down) * 3 + 1 + j - 2 * across
                    )
                    total += tl.where(is_here, windows[4 * down + 2 * across], 0.0)
            at = ((image * large_height + 2 * y + i) * large_width + 2 * x + j) * vectors * VECTOR + c
            tl.store(result + at, total, (2 * y + i < large_height) & (2 * x + j < large_width))
