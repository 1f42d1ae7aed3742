"""A stable sort of each row of a table of int64 keys, in a few launches where torch's takes twenty a row.

Counting sorts short runs. Each further launch merges eight: a key's place is the sum of its places in them.
"""

import torch
import triton.language as tl
from torch import Tensor

from surefoot._runtime.compiling import release_launches
from surefoot._runtime.launch import Kernel, blocks

LAST_KEY = tl.constexpr(2**63 - 1)
_FIRST_RUN, _FAN, _OWN = 64, 8, 32
_LONGEST_ROW = 2**17  # Beyond it, torch's radix sort is the faster.


def sort_rows(keys: Tensor) -> tuple[Tensor, Tensor]:
    """For `(S, B, N)` keys, which is at each place and the place of each, as `(S, B * N)` flat indices."""
    tables, batch, count = keys.shape
    places, *buffers = keys.new_empty((5, tables, batch * count))
    given, spare = buffers[:2], buffers[2:]  # Each is keys, and their indices.
    if count > _LONGEST_ROW:
        release_launches()
        for index, row in enumerate(keys.view(-1, count)):
            torch.add(row.argsort(stable=True), index % batch * count, out=given[1].view(-1, count)[index])
        indices = torch.arange(batch * count, device=keys.device)
        return given[1], places.scatter_(1, given[1], indices.expand_as(places))
    programs, run = tables * batch * blocks(count, _OWN), _FIRST_RUN
    _sort_runs.launch(programs, keys, *given, count, batch, RUN=run, OWN=_OWN)
    while True:
        _merge_runs.launch(programs, *given, *spare, places, count, batch, run, FAN=_FAN, OWN=_OWN)
        given, spare, run = spare, given, run * _FAN
        if run >= count:
            return given[1], places


@Kernel
def _sort_runs(
    keys: tl.tensor, run_keys: tl.tensor, run_indices: tl.tensor, count: tl.int32, batch: tl.int64,
    RUN: tl.constexpr, OWN: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(count, OWN)
    row, start = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * OWN
    column, rival = start + tl.arange(0, OWN), start // RUN * RUN + tl.arange(0, RUN)[None, :]
    own = tl.load(keys + row * count + column, column < count, LAST_KEY)
    other = tl.load(keys + row * count + rival, rival < count, LAST_KEY)
    ahead = tl.where(rival < column[:, None], other <= own[:, None], other < own[:, None])
    place = row * count + start // RUN * RUN + tl.sum(ahead.to(tl.int32), 1)
    tl.store(run_keys + place, own, column < count)
    tl.store(run_indices + place, row % batch * count + column, column < count)


@Kernel
def _merge_runs(
    keys: tl.tensor, indices: tl.tensor, merged_keys: tl.tensor, merged_indices: tl.tensor, places: tl.tensor,
    count: tl.int32, batch: tl.int64, run: tl.int32, FAN: tl.constexpr, OWN: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(count, OWN)
    row, start = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * OWN
    keys += row * count
    own_run, first_run = start // run * run, start // (run * FAN) * (run * FAN)
    # The tile is flat so that a warp searches one run, for keys that lie close together.
    lane = tl.arange(0, FAN * OWN)
    own, searched = tl.load(keys + tl.minimum(start + lane % OWN, count - 1)), first_run + lane // OWN * run
    length = tl.where(searched == own_run, 0, tl.minimum(count - searched, run))
    ahead, step = tl.zeros([FAN * OWN], tl.int32), run + 0
    while step > 0:
        within = ahead + step <= length
        other = tl.load(keys + (searched + ahead + step - 1), within, 0)
        ahead += tl.where(within & tl.where(searched < own_run, other <= own, other < own), step, 0)
        step >>= 1

    slot = start + tl.arange(0, OWN)
    real, place = slot < count, first_run + slot - own_run + tl.sum(ahead.reshape(FAN, OWN), 0)
    index = tl.load(indices + row * count + slot, real, 0)
    tl.store(merged_indices + row * count + place, index, real)
    if run * FAN < count:
        tl.store(merged_keys + row * count + place, tl.load(keys + slot, real), real)
    else:
        tl.store(places + row // batch * batch * count + index, row % batch * count + place, real)
