"""The best anchors of every level at once, by radix selection.

Each launch but the last settles one more byte of the worst logit that is taken. A level is cut into chunks
with a histogram each, so the last launch also knows how many anchors the chunks before its own take.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel

Pyramid = tuple[int, int, int, int]  # Its levels, the finest one's height and width, and the anchors a cell.

_CHUNKS, _BLOCK, _WARPS = 32, 2048, 8
_BYTES = {torch.bfloat16: 2, torch.float16: 3}  # Of a float32, that tell these values apart.


def select_best(predicted: Tensor, pyramid: Pyramid, count: int, total: int) -> Tensor:
    """The `(B, total)` rows, in rising order. Among equal logits the lower rows are taken."""
    batch, anchors, columns = predicted.shape
    programs, steps = batch * pyramid[0] * _CHUNKS, _BYTES.get(predicted.dtype, 4)
    histograms = predicted.new_empty((steps, programs, 256), dtype=torch.int32)
    rows = predicted.new_empty((batch, total), dtype=torch.int64)
    sizes = (*pyramid, anchors, columns, count, total, steps)
    for step in range(steps + 1):
        _select.launch(
            programs, predicted, histograms, rows, *sizes, step, CHUNKS=_CHUNKS, BLOCK=_BLOCK, warps=_WARPS
        )
    return rows


@triton.jit
def level_size(level: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return ((height - 1) >> level) + 1, ((width - 1) >> level) + 1


@triton.jit
def _keys(logits: tl.tensor) -> tl.tensor:
    """32 bits that rise as the logit falls. NaN counts as the best, so that NMS reports it."""
    logits = logits.to(tl.float32)
    bits = tl.where(logits == logits, logits, float("inf")).to(tl.int32, bitcast=True)
    bits = tl.where(logits == 0, 0, bits).to(tl.int64)
    return tl.where(bits < 0, bits + 2**32, 2**31 - 1 - bits)


@Kernel
def _select(
    predicted: tl.tensor, histograms: tl.tensor, rows: tl.tensor,
    levels: tl.int32, height: tl.int64, width: tl.int64, each: tl.int64, anchors: tl.int64, columns: tl.int64,
    count: tl.int64, total: tl.int64, steps: tl.int32, step: tl.int32,
    CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    chunk, level, sample = program % CHUNKS, program // CHUNKS % levels, program // CHUNKS // levels
    rows += sample * total
    start, size, finer = tl.zeros([], tl.int64), height.to(tl.int64) * width * each, 0
    while finer < level:
        start += size
        rows += tl.minimum(size, count)
        finer += 1
        down, across = level_size(finer, height, width)
        size = down.to(tl.int64) * across * each

    # Keys that start below `prefix` are taken, and the first `wanted` of those that start with it.
    prefix, wanted = tl.zeros([], tl.int64), tl.minimum(size, count).to(tl.int32)
    better_before, tied_before, settled = 0, 0, 0
    byte = tl.arange(0, 256)
    while settled < step:
        peers = histograms + (settled * tl.num_programs(0) + program - chunk) * 256 + byte
        in_level, before = tl.zeros([256], tl.int32), tl.full([256], 0, tl.int32)
        for peer in tl.static_range(CHUNKS):  # Summing a tile across warps is several times slower.
            before = tl.where(peer == chunk, in_level, before)
            in_level += tl.load(peers + peer * 256)
        last = tl.sum((tl.cumsum(in_level) < wanted).to(tl.int32))
        wanted -= tl.sum(tl.where(byte < last, in_level, 0))
        better_before += tl.sum(tl.where(byte < last, before, 0))
        tied_before = tl.sum(tl.where(byte == last, before, 0))
        prefix = prefix * 256 + last
        settled += 1

    span = (size + CHUNKS - 1) // CHUNKS
    first, stop = start + chunk * span, start + tl.minimum(chunk * span + span, size)
    histogram = tl.zeros([256], tl.int32)
    while first < stop:
        row = first + tl.arange(0, BLOCK)
        keys = _keys(tl.load(predicted + (sample * anchors + row) * columns, row < stop, 0.0))
        better = (row < stop) & (keys >> (32 - 8 * step) < prefix)
        tied = (row < stop) & (keys >> (32 - 8 * step) == prefix)
        if step < steps:
            histogram += tl.histogram(((keys >> (24 - 8 * step)) & 255).to(tl.int32), 256, tied)
        else:
            both = better.to(tl.int32) + (tied.to(tl.int32) << 16)  # One scan counts the two.
            so_far, in_block = tl.cumsum(both), tl.sum(both)
            ties = tied_before + (so_far >> 16)
            slot = better_before + (so_far & 65535) + tl.minimum(ties, wanted) - 1
            tl.store(rows + slot, row, better | (tied & (ties <= wanted)))
            better_before += in_block & 65535
            tied_before += in_block >> 16
        first += BLOCK
    if step < steps:
        tl.store(histograms + (step * tl.num_programs(0) + program) * 256 + byte, histogram)
