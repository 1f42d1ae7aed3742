"""Segments in Triton, with no atomics, so that results repeat bit for bit.

A program reduces its short segments side by side, and then each long one with all its threads. Chunks of rows
that lie wholly inside one segment are reduced beforehand, which spreads a huge segment over the whole GPU.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks, power_of_two
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._segments.gpu_terms import combine, fold_rows, identity, load_terms, place, segment_of

_SHORT = tl.constexpr(32)
_CHUNK = tl.constexpr(512)
_TILE_VALUES, _MOST_ROWS, _MOST_CHANNELS, _VECTOR = 2048, 128, 64, 4
_LONG_ROWS_A_PROGRAM = 256


def reduce(
    kind: str, values: Tensor, indptr: Tensor, anchors: Tensor | None, result: Tensor, record: Tensor | None
) -> None:
    rows, segments = len(values), len(result)
    strips, vectors, tile = _tiling(values.shape[1])
    chunks = rows // _CHUNK.value
    partials = values.new_empty((chunks, values.shape[1]), dtype=arithmetic_dtype(values))
    shared = (values, indptr, anchors, partials)
    _reduce_chunks.launch(chunks * strips, *shared, segments, vectors, strips, KIND=kind, **tile)
    typical = rows // max(segments, 1)
    span = tile["ROWS"] if 2 * typical <= _SHORT.value else blocks(_LONG_ROWS_A_PROGRAM, typical)
    sizes = (rows, segments, vectors, strips, span)
    _reduce.launch(blocks(segments + 1, span) * strips, *shared, result, record, *sizes, KIND=kind, **tile)


def spread(
    kind: str, totals: Tensor, indptr: Tensor, values: Tensor | None, anchors: Tensor | None, result: Tensor
) -> None:
    strips, vectors, tile = _tiling(result.shape[1])
    programs, sizes = blocks(len(result), tile["ROWS"]) * strips, (len(result), len(totals), vectors, strips)
    _spread.launch(programs, totals, indptr, values, anchors, result, *sizes, KIND=kind, **tile)


def _tiling(channels: int) -> tuple[int, int, dict[str, Any]]:
    """Rows are passed as a count of vectors, which tells the compiler that they are aligned."""
    width, vector = power_of_two(channels, most=_MOST_CHANNELS), 1 if channels % _VECTOR else _VECTOR
    tile = {"ROWS": min(_TILE_VALUES // width, _MOST_ROWS), "CHANNELS": width, "VECTOR": vector}
    return max(blocks(channels, width), 1), channels // vector, tile


@Kernel
def _reduce_chunks(
    values: tl.tensor, indptr: tl.tensor, anchors: tl.tensor, partials: tl.tensor,
    segments: tl.int64, vectors: tl.int64, strips: tl.int64,
    KIND: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    real = partials.dtype.element_ty
    channels = vectors * VECTOR
    chunk, channel = place(strips, CHANNELS)
    start = chunk * _CHUNK
    segment = segment_of(indptr, start, segments)
    if tl.load(indptr + segment + 1) >= start + _CHUNK:
        anchor = _anchor(anchors, segment * channels + channel, channel < channels, real)
        total = fold_rows(values, start, start + _CHUNK, channel, channels, anchor, real, KIND, ROWS)
        tl.store(partials + chunk * channels + channel, total, channel < channels)


@Kernel
def _reduce(
    values: tl.tensor, indptr: tl.tensor, anchors: tl.tensor, partials: tl.tensor,
    result: tl.tensor, record: tl.tensor,
    rows: tl.int64, segments: tl.int64, vectors: tl.int64, strips: tl.int64, span: tl.int64,
    KIND: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    real = partials.dtype.element_ty
    channels = vectors * VECTOR
    block, channel = place(strips, CHANNELS)
    lane = tl.arange(0, ROWS)
    segment = block * span + lane
    if record is not None:
        _check(indptr, record, segment, (lane < span) & (tl.min(channel) == 0), rows, segments)
    own = (lane < span) & (segment < segments)
    start, stop = _bounds(indptr, segment, own, rows)
    is_long = stop - start > _SHORT

    length = tl.where(is_long, 0, stop - start).to(tl.int32)
    targets = segment[:, None] * channels + channel
    wanted = (own & ~is_long)[:, None] & (channel < channels)
    anchor = _anchor(anchors, targets, wanted, real)
    total = identity(tl.zeros([ROWS, CHANNELS], real), KIND)
    sources = values + start[:, None] * channels + channel
    step, steps = 0, tl.max(length)
    while step < steps:
        terms = load_terms(sources + step * channels, wanted & (step < length)[:, None], anchor, real, KIND)
        total = combine(total, terms, KIND)
        step += 1
    if KIND == "mean":
        total /= tl.maximum(length, 1)[:, None].to(real)
    tl.store(result + targets, tl.where(length[:, None] > 0, total, 0), wanted)

    turn = tl.min(tl.where(is_long, lane, ROWS))
    while turn < ROWS:
        one = block * span + turn
        _reduce_long(values, indptr, anchors, partials, result, one, rows, channel, channels, KIND, ROWS)
        turn = tl.min(tl.where(is_long & (lane > turn), lane, ROWS))


@triton.jit
def _reduce_long(
    values: tl.tensor, indptr: tl.tensor, anchors: tl.tensor, partials: tl.tensor, result: tl.tensor,
    segment: tl.tensor, rows: tl.tensor, channel: tl.tensor, channels: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    real = partials.dtype.element_ty
    targets = segment * channels + channel
    start, stop = _bounds(indptr, segment, segment >= 0, rows)
    anchor = _anchor(anchors, targets, channel < channels, real)
    first, last = (start + _CHUNK - 1) // _CHUNK, stop // _CHUNK
    head_stop = tl.where(first < last, first * _CHUNK, stop)
    total = fold_rows(values, start, head_stop, channel, channels, anchor, real, KIND, ROWS)
    if first < last:
        tail = fold_rows(values, last * _CHUNK, stop, channel, channels, anchor, real, KIND, ROWS)
        if KIND == "ties" or KIND == "exp":
            middle = fold_rows(partials, first, last, channel, channels, anchor, real, "sum", ROWS)
        else:
            middle = fold_rows(partials, first, last, channel, channels, anchor, real, KIND, ROWS)
        total = combine(combine(total, middle, KIND), tail, KIND)
    if KIND == "mean":
        total /= (stop - start).to(real)
    tl.store(result + targets, total, channel < channels)


@Kernel
def _spread(
    totals: tl.tensor, indptr: tl.tensor, values: tl.tensor, anchors: tl.tensor, result: tl.tensor,
    rows: tl.int64, segments: tl.int64, vectors: tl.int64, strips: tl.int64,
    KIND: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    channels = vectors * VECTOR
    block, channel = place(strips, CHANNELS)
    row = block * ROWS + tl.arange(0, ROWS)
    segment = segment_of(indptr, row, segments)
    sources, targets = segment[:, None] * channels + channel, row[:, None] * channels + channel
    wanted = (row < rows)[:, None] & (channel < channels)
    total = tl.load(totals + sources, wanted, 0.0)
    if totals.dtype.element_ty != tl.float64:
        total = total.to(tl.float32)
    if KIND == "mean":
        start, stop = _bounds(indptr, segment, row < rows, rows)
        total /= tl.maximum(stop - start, 1)[:, None].to(total.dtype)
    if values is not None:
        anchor = _anchor(anchors, sources, wanted, total.dtype)
        terms = load_terms(values + targets, wanted, anchor, total.dtype, KIND)
        total = terms / total if KIND == "exp" else tl.where(terms > 0, total, 0)
    tl.store(result + targets, total, wanted)


@triton.jit
def _anchor(anchors: tl.tensor, offsets: tl.tensor, wanted: tl.tensor, real: tl.constexpr) -> tl.tensor:
    anchor = tl.zeros(offsets.shape, real)
    if anchors is not None:
        anchor = tl.load(anchors + offsets, wanted, 0.0).to(real)
    return anchor


@triton.jit
def _bounds(indptr: tl.tensor, segment: tl.tensor, own: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """Inside the rows, whatever `indptr` holds."""
    start = tl.minimum(tl.maximum(tl.load(indptr + segment, own, 0).to(tl.int64), 0), rows)
    return start, tl.minimum(tl.maximum(tl.load(indptr + segment + 1, own, 0).to(tl.int64), start), rows)


@triton.jit
def _check(
    indptr: tl.tensor, record: tl.tensor, position: tl.tensor, own: tl.tensor,
    rows: tl.tensor, segments: tl.tensor,
) -> None:  # fmt: skip
    own &= position <= segments
    bound = tl.load(indptr + position, own, 0).to(tl.int64)
    before = tl.load(indptr + position - 1, own & (position > 0), 0).to(tl.int64)
    bad = (
        (bound < before)
        | (bound > tl.where(position > 0, rows, 0))
        | ((position == segments) & (bound < rows))
    )
    record_fault(record, own & bad, position, bound)
