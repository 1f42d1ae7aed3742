"""The spatial index on a GPU: points sorted along a Hilbert curve, under three levels of bounding boxes.

Each level has a 32nd as many entries as the one below. Entries are stored 32 at a time, field by field, as
the bits of floats: a point's `x, y, z` and row, or a box's two corners and the lowest row inside it. Clouds
follow one another, so a box may span two.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._boxes.gpu_sort import sort_rows
from surefoot.ops._points.conventions import batch_shape
from surefoot.ops._points.gpu_clouds import as_bits, bits_dtype, from_bits, load_point

POINT_WORDS, BOX_WORDS = tl.constexpr(4 * 32), tl.constexpr(7 * 32)
_KEYED_AT_ONCE = 256


class Tree(NamedTuple):
    """All in one tensor: the points, then the boxes of each level from its offset."""

    words: Tensor | None
    leaves: int
    branches: int
    trunks: int


def build_tree(points: Tensor, lengths: Tensor | None) -> Tree:
    clouds, total = batch_shape(points, lengths)
    rows = clouds if lengths is None else 1
    keys = points.new_empty((1, rows, total // rows), dtype=torch.int64)
    bits = min((63 - (clouds - 1).bit_length()) // 3, 20)
    _make_keys.launch(
        blocks(total, _KEYED_AT_ONCE),
        points,
        lengths,
        keys,
        total,
        clouds,
        bits,
        BLOCK=_KEYED_AT_ONCE,
        warps=8,
    )
    order = sort_rows(keys)[0]
    branch_count, trunk_count = blocks(total, 32**2), blocks(total, 32**3)
    leaves = branch_count * 32 * POINT_WORDS.value
    branches = leaves + branch_count * BOX_WORDS.value
    trunks = branches + trunk_count * BOX_WORDS.value
    words = points.new_empty(trunks + blocks(trunk_count, 32) * BOX_WORDS.value, dtype=bits_dtype(points))
    _fill_branches.launch(branch_count, points, order, words, total, leaves, branches, warps=8)
    _fill_trunks.launch(trunk_count, words, branch_count, branches, trunks, warps=1)
    return Tree(words, leaves, branches, trunks)


@Kernel
def _make_keys(
    points: tl.tensor, lengths: tl.tensor, keys: tl.tensor, total: tl.int32, clouds: tl.int32, bits: tl.int32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The order sets only the speed. Space wraps around, so strays cannot crowd the rest into a cell."""
    row = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), total - 1)
    cells_a_span = tl.exp2((bits * 5 // 8).to(tl.float32))
    per_unit = cells_a_span / _usual_span(points, total, total // clouds, BLOCK)
    x, y, z = load_point(points, row)
    key = _along_hilbert_curve(_cell(x * per_unit), _cell(y * per_unit), _cell(z * per_unit), bits)
    if lengths is not None:
        cloud, end, owner = 0, 0, tl.zeros([BLOCK], tl.int64)
        while (cloud < clouds - 1) & (end // BLOCK <= tl.program_id(0)):
            end += tl.load(lengths + cloud).to(tl.int32)
            owner += (end <= row).to(tl.int64)
            cloud += 1
        key |= owner << (3 * bits).to(tl.int64)
    tl.store(keys + row, key)


@triton.jit
def _usual_span(points: tl.tensor, total: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The geometric mean of distances between some points, most pairs being of one cloud."""
    pair = tl.arange(0, BLOCK).to(tl.int64)
    row = pair * total // BLOCK
    x, y, z = load_point(points, row)
    u, v, w = load_point(points, tl.minimum(row + 1 + pair * 157 % BLOCK * size // (4 * BLOCK), total - 1))
    span = (tl.abs(x - u) + tl.abs(y - v) + tl.abs(z - w)).to(tl.float32)
    sound = (span > 0) & (span < float("inf"))
    return tl.exp2(tl.sum(tl.log2(tl.where(sound, span, 1.0))) / tl.maximum(tl.sum(sound.to(tl.int32)), 1))


@triton.jit
def _cell(place: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(place) < 1e18, place, 0.0).to(tl.int64).to(tl.int32)


@triton.jit
def _along_hilbert_curve(x: tl.tensor, y: tl.tensor, z: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Skilling's method: each octant reflects or exchanges the lower bits, and its Gray code is undone."""
    key, bit = tl.zeros(x.shape, tl.int64), bits - 1
    while bit >= 0:
        a, b, c, lower = (x >> bit) & 1, (y >> bit) & 1, (z >> bit) & 1, (1 << bit) - 1
        key = key << 3 | ((a * 7 ^ b * 3 ^ c) ^ (key & 1).to(tl.int32) * 7).to(tl.int64)
        x ^= a * lower
        exchanged = (x ^ y) & lower * (1 - b)
        x, y = x ^ exchanged ^ b * lower, y ^ exchanged
        exchanged = (x ^ z) & lower * (1 - c)
        x, z = x ^ exchanged ^ c * lower, z ^ exchanged
        bit -= 1
    return key


@Kernel
def _fill_branches(
    points: tl.tensor,
    order: tl.tensor,
    words: tl.tensor,
    total: tl.int32,
    leaves: tl.int64,
    branches: tl.int64,
) -> None:
    branch, child = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    leaf = branch * 32 + child[:, None]
    row = tl.load(order + tl.minimum(leaf * 32 + child[None, :], total - 1))
    point, entry = load_point(points, row), words + leaf * POINT_WORDS + child[None, :]
    leaf_box = words + leaves + branch * BOX_WORDS + child
    branch_box = words + branches + branch // 32 * BOX_WORDS + branch % 32
    for axis in tl.static_range(3):
        tl.store(entry + axis * 32, as_bits(point[axis]))
        low, high = tl.min(point[axis], 1), tl.max(point[axis], 1)
        tl.store(leaf_box + axis * 32, as_bits(low))
        tl.store(leaf_box + (axis + 3) * 32, as_bits(high))
        tl.store(branch_box + axis * 32, as_bits(tl.min(low)))
        tl.store(branch_box + (axis + 3) * 32, as_bits(tl.max(high)))
    tl.store(entry + 3 * 32, row)
    lowest = tl.min(row.to(tl.int32), 1)
    tl.store(leaf_box + 6 * 32, lowest)
    tl.store(branch_box + 6 * 32, tl.min(lowest))


@Kernel
def _fill_trunks(words: tl.tensor, count: tl.int32, branches: tl.int64, trunks: tl.int64) -> None:
    trunk = tl.program_id(0).to(tl.int64)
    children = words + branches + trunk * BOX_WORDS + tl.minimum(tl.arange(0, 32), count - 1 - trunk * 32)
    box = words + trunks + trunk // 32 * BOX_WORDS + trunk % 32
    for axis in tl.static_range(3):
        tl.store(box + axis * 32, as_bits(tl.min(from_bits(tl.load(children + axis * 32)))))
        tl.store(box + (axis + 3) * 32, as_bits(tl.max(from_bits(tl.load(children + (axis + 3) * 32)))))
    tl.store(box + 6 * 32, tl.min(tl.load(children + 6 * 32)))
