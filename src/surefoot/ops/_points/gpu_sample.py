"""Farthest point sampling in Triton.

A small cloud stays in one program's registers, and gives a point a step. A large one gives hundreds a round.
Call a point's distance to the sample, with its row to break ties, its key. The plain method takes points by
falling key. So a point is sure to be taken at its present key if no point with a greater key lies within that
distance of it, and taking it early changes nothing but the points in that ball.

The cloud is dealt into buckets, a warp each. In a round's first step each bucket lowers its keys and names
its best few. Every key above the best that went unnamed is then known, so in the second step the buckets take
those of theirs that are sure. Sorting what was taken by key gives exactly the plain method's order.

Programs draw numbered tickets for this work, and wait only for earlier tickets, whose holders are running. So
they need not all fit on the GPU at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import UnfusedKernel, blocks, power_of_two
from surefoot.ops._points.conventions import Style
from surefoot.ops._points.gpu_clouds import LAST, as_bits, bits_dtype, from_bits, load_point, squared

_MOST_IN_REGISTERS = 4096
_POINTS_A_WARP = 256
_BUCKET, _NAMED, _AT_ONCE = None, 8, 16
_TICKET, _DONE, _TAKEN, _ENDED, _COUNTERS = (tl.constexpr(word) for word in (0, 32, 64, 65, 96))


def sample(
    points: Tensor, spans: Tensor | None, clouds: int, largest: int, indices: Tensor, style: Style
) -> None:
    """`spans` is `(B, 4)`: where a cloud starts, its size, and the same of its sample. Or all are alike."""
    if not indices.numel():
        return
    given, sizes = (points, spans, indices), (largest, indices.numel() // clouds)
    written = (style.local, style.missing, style.repeats)
    if largest <= _MOST_IN_REGISTERS:
        block = power_of_two(max(largest, 128), most=_MOST_IN_REGISTERS)
        _sample_in_turn.launch(
            clouds, *given, *sizes, *written, BLOCK=block, warps=max(block // _POINTS_A_WARP, 1)
        )
        return
    bucket = _BUCKET or (128 if points.numel() <= 3 * 2**15 else 512)
    buckets = blocks(largest, bucket)
    room, slots = buckets * bucket, blocks(buckets * _NAMED, 256) * 256
    words = points.new_empty((clouds, 9 * room + 8 * slots), dtype=bits_dtype(points))
    counters = points.new_zeros((clouds, _COUNTERS.value), dtype=torch.int32)
    _sample_in_rounds.launch(
        clouds * buckets, points, spans, words, counters, *sizes, buckets,
        BUCKET=bucket, NAMED=_NAMED, AT_ONCE=_AT_ONCE, warps=1,
    )  # fmt: skip
    parts = min(blocks(max(sizes[1], 1024), 16), 4096)
    _put_in_order.launch(
        clouds * parts, words, spans, indices, counters, *sizes, room, words.shape[1], parts, *written
    )


@triton.jit
def _span(spans: tl.tensor, cloud: tl.tensor, size: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    if spans is None:
        start, first = cloud.to(tl.int64) * size, cloud.to(tl.int64) * count
    else:
        span = spans + cloud.to(tl.int64) * 4
        start, first = tl.load(span), tl.load(span + 2)
        size, count = tl.load(span + 1).to(tl.int32), tl.load(span + 3).to(tl.int32)
    return start, size, first, count


@UnfusedKernel
def _sample_in_turn(
    points: tl.tensor, spans: tl.tensor, indices: tl.tensor, size: tl.int32, count: tl.int32,
    local: tl.int32, missing: tl.int32, repeats: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, size, first, count = _span(spans, tl.program_id(0), size, count)
    points, indices, origin = points + start * 3, indices + first, tl.where(local != 0, 0, start)
    row, done = tl.arange(0, BLOCK), 0
    if size > 0:
        x, y, z = load_point(points, tl.minimum(row, size - 1))
        keys = tl.where(row < size, as_bits(tl.full([BLOCK], float("inf"), x.dtype)), -1)
        best, chosen = tl.max(keys), 0
        while (done < count) & (best >= repeats):
            tl.store(indices + done, origin + chosen)
            u, v, w = load_point(points, chosen)
            keys = tl.where(row == chosen, -1, tl.minimum(keys, as_bits(squared(x - u, y - v, z - w))))
            best = tl.max(keys)
            chosen = tl.min(tl.where(keys == best, row, BLOCK))
            done += 1
    while done < count:
        tl.store(indices + done + row, missing, row < count - done)
        done += BLOCK


@UnfusedKernel
def _sample_in_rounds(
    points: tl.tensor, spans: tl.tensor, words: tl.tensor, counters: tl.tensor, size: tl.int32,
    count: tl.int32, team: tl.int32, BUCKET: tl.constexpr, NAMED: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """A cloud's words are bits: `x, y, z, key, row` of what was taken; `x, y, z, key` of the buckets;
    `x, y, z, key, row` of the named, with the key and row of their bucket's best unnamed; and notes.
    """
    cloud = tl.program_id(0) // team
    start, size, _, count = _span(spans, cloud, size, count)
    room, slots = team.to(tl.int64) * BUCKET, tl.cdiv(team * NAMED, 256) * 256
    points, counters = points + start * 3, counters + cloud.to(tl.int64) * _COUNTERS
    taken = words + cloud * (9 * room + 8 * slots)
    dealt, named = taken + 5 * room, taken + 9 * room
    buckets = tl.cdiv(size, BUCKET)
    working = (tl.program_id(0) % team < buckets) & (count > 0)
    while working:
        ticket = tl.atomic_add(counters + _TICKET, 1, sem="relaxed")
        step, bucket = ticket // buckets, ticket % buckets
        done = tl.atomic_add(counters + _DONE, 0, sem="acquire")
        while done < step * buckets:
            done = tl.atomic_add(counters + _DONE, 0, sem="acquire")
        working = done < 2**30
        if working:
            if step % 2 == 0:
                total = tl.load(counters + _TAKEN, cache_modifier=".cg")
                _lower_and_name(
                    points, taken, dealt, named, room, slots, size, count, total, bucket, buckets, step,
                    BUCKET, NAMED, AT_ONCE,
                )  # fmt: skip
            else:
                working = _take_sure(
                    taken, dealt, named, counters, room, slots, bucket, buckets, BUCKET, NAMED
                )
            tl.debug_barrier()
            if working:
                tl.atomic_add(counters + _DONE, 1, sem="release")
            else:
                tl.atomic_or(counters + _DONE, 2**30, sem="relaxed")


@triton.jit
def _read(words: tl.tensor) -> tl.tensor:
    """What another program wrote."""
    return tl.load(words, cache_modifier=".cg")


@triton.jit
def _lower_and_name(
    points: tl.tensor, taken: tl.tensor, dealt: tl.tensor, named: tl.tensor, room: tl.tensor,
    slots: tl.tensor, size: tl.tensor, count: tl.tensor, total: tl.tensor, bucket: tl.tensor,
    buckets: tl.tensor, step: tl.tensor, BUCKET: tl.constexpr, NAMED: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """The notes are how many taken points the bucket has seen, and the least key among the first `count`."""
    place, notes = tl.arange(0, BUCKET), named + 7 * slots + bucket * 2
    own = dealt + bucket.to(tl.int64) * BUCKET + place
    # Each hand starts at another bucket, or a scanner's beams could get one each.
    row = place * buckets + (bucket + (place * place * 40503 >> 7)) % buckets
    if step == 0:
        x, y, z = load_point(points, tl.minimum(row, size - 1))
        tl.store(own, as_bits(x))
        tl.store(own + room, as_bits(y))
        tl.store(own + 2 * room, as_bits(z))
        least = as_bits(tl.full([], float("inf"), x.dtype))
        keys = tl.where(row < size, least, -1)
    else:
        x, y, z = from_bits(_read(own)), from_bits(_read(own + room)), from_bits(_read(own + 2 * room))
        keys, first, least = _read(own + 3 * room), _read(notes).to(tl.int32), _read(notes + 1)
        first = first // AT_ONCE * AT_ONCE
        while first < total:
            new = tl.multiple_of(first, AT_ONCE) + tl.arange(0, AT_ONCE)[:, None]
            u, v = from_bits(_read(taken + new)), from_bits(_read(taken + room + new))
            w, reach = from_bits(_read(taken + 2 * room + new)), _read(taken + 3 * room + new)
            if first < count:
                least = tl.minimum(least, tl.min(tl.where(new < total, reach, least)))
            square = squared(x[None, :] - u, y[None, :] - v, z[None, :] - w)
            inside = square < tl.where(new < total, from_bits(reach), 0.0)
            keys = tl.minimum(keys, tl.min(as_bits(tl.where(inside, square, float("inf"))), 0))
            first += AT_ONCE
    tl.store(own + 3 * room, keys)
    tl.store(notes, total)
    tl.store(notes + 1, least)

    # Once there are enough, only keys that could displace one of them matter.
    keys = tl.where((total < count) | (keys >= least), keys, -1)
    rank = tl.arange(0, 2 * NAMED)
    best_keys, best_rows, found = tl.full([2 * NAMED], -1, keys.dtype), rank * 0, 0
    while found <= NAMED:
        best = tl.max(keys)
        chosen = tl.min(tl.where(keys == best, row, LAST))
        keys = tl.where(row == chosen, -1, keys)
        best_keys, best_rows = (
            tl.where(rank == found, best, best_keys),
            tl.where(rank == found, chosen, best_rows),
        )
        found += 1
    u, v, w = load_point(points, tl.minimum(best_rows, size - 1))
    slot = named + bucket * NAMED + rank
    tl.store(slot, as_bits(u), rank < NAMED)
    tl.store(slot + slots, as_bits(v), rank < NAMED)
    tl.store(slot + 2 * slots, as_bits(w), rank < NAMED)
    tl.store(slot + 3 * slots, best_keys, rank < NAMED)
    tl.store(slot + 4 * slots, best_rows, rank < NAMED)
    tl.store(slot + 5 * slots, tl.sum(tl.where(rank == NAMED, best_keys, 0)), rank < NAMED)
    tl.store(slot + 6 * slots, tl.sum(tl.where(rank == NAMED, best_rows, 0)), rank < NAMED)


@triton.jit
def _take_sure(
    taken: tl.tensor, dealt: tl.tensor, named: tl.tensor, counters: tl.tensor, room: tl.tensor,
    slots: tl.tensor, bucket: tl.tensor, buckets: tl.tensor, BUCKET: tl.constexpr, NAMED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns whether any bucket named a point."""
    own = named + bucket * NAMED + tl.arange(0, NAMED)[:, None]
    x, y, z = _read(own), _read(own + slots), _read(own + 2 * slots)
    key, row = _read(own + 3 * slots), _read(own + 4 * slots).to(tl.int32)
    closest, first = tl.full([NAMED, 256], float("inf"), from_bits(key).dtype), 0
    top, floor = tl.full([1, 256], -1, key.dtype), tl.full([1, 256], -2, key.dtype)
    floor_row = tl.zeros([1, 256], tl.int32)
    while first < buckets * NAMED:
        slot = tl.multiple_of(first, 256) + tl.arange(0, 256)[None, :]
        u, v, w = _read(named + slot), _read(named + slots + slot), _read(named + 2 * slots + slot)
        other = tl.where(slot < buckets * NAMED, _read(named + 3 * slots + slot), -1)
        other_row = _read(named + 4 * slots + slot).to(tl.int32)
        unnamed = tl.where(slot < buckets * NAMED, _read(named + 5 * slots + slot), -2)
        unnamed_row = _read(named + 6 * slots + slot).to(tl.int32)
        square = squared(
            from_bits(x) - from_bits(u), from_bits(y) - from_bits(v), from_bits(z) - from_bits(w)
        )
        closest = tl.where(_ahead(other, other_row, key, row), tl.minimum(closest, square), closest)
        higher = _ahead(unnamed, unnamed_row, floor, floor_row)
        floor, floor_row = tl.where(higher, unnamed, floor), tl.where(higher, unnamed_row, floor_row)
        top = tl.maximum(top, other)
        first += 256
    bound = tl.max(floor)
    known = _ahead(key, row, bound, tl.min(tl.where(floor == bound, floor_row, LAST)))
    sure = known & (key >= 0) & ~(from_bits(tl.min(as_bits(closest), 1))[:, None] < from_bits(key))
    more = tl.sum(sure.to(tl.int32))
    if more > 0:
        place = (
            taken
            + tl.atomic_add(counters + _TAKEN, more, sem="relaxed")
            + tl.cumsum(sure.to(tl.int32), 0)
            - 1
        )
        tl.store(place, x, sure)
        tl.store(place + room, y, sure)
        tl.store(place + 2 * room, z, sure)
        tl.store(place + 3 * room, key, sure)
        tl.store(place + 4 * room, row, sure)
        tl.store(dealt + 3 * room + bucket.to(tl.int64) * BUCKET + row // buckets, -1, sure)
    return tl.max(top) >= 0


@triton.jit
def _ahead(key: tl.tensor, row: tl.tensor, other: tl.tensor, other_row: tl.tensor) -> tl.tensor:
    return (key > other) | ((key == other) & (row < other_row))


@UnfusedKernel
def _put_in_order(
    words: tl.tensor, spans: tl.tensor, indices: tl.tensor, counters: tl.tensor, size: tl.int32,
    count: tl.int32, room: tl.int64, stride: tl.int64, parts: tl.int32, local: tl.int32, missing: tl.int32,
    repeats: tl.int32,
) -> None:  # fmt: skip
    """A point's place is the number ahead of it."""
    cloud, own = tl.program_id(0) // parts, tl.program_id(0) % parts * 16 + tl.arange(0, 16)
    start, _, first, count = _span(spans, cloud, size, count)
    keys, total = (
        words + cloud * stride + 3 * room,
        tl.load(counters + cloud.to(tl.int64) * _COUNTERS + _TAKEN),
    )
    while tl.min(own) < tl.maximum(total, count):
        key, row = tl.load(keys + own, own < total, -1), tl.load(keys + room + own, own < total, 0)
        ahead, seen = tl.zeros([16, 512], tl.int32), 0
        while seen < total:
            slot = seen + tl.arange(0, 512)[None, :]
            other, other_row = (
                tl.load(keys + slot, slot < total, -1),
                tl.load(keys + room + slot, slot < total, 0),
            )
            ahead += _ahead(other, other_row, key[:, None], row[:, None]).to(tl.int32)
            seen += 512
        place = tl.where(own < total, tl.sum(ahead, 1), own)
        index = tl.where(key >= repeats, tl.where(local != 0, 0, start) + row, missing)
        tl.store(indices + first + place, index, place < count)
        own += parts * 16
