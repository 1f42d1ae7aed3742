"""A stable sort of each row of a table of int64 keys, in two launches where torch's takes a dozen or more.

Counting sorts runs of 1,024 keys. A key's place is then the sum of its places in all the runs.
"""

import torch
import triton.language as tl
from torch import Tensor

from surefoot._runtime.compiling import release_launches
from surefoot._runtime.launch import Kernel, blocks

LAST_KEY = tl.constexpr(2**63 - 1)
_RUN_BITS = 10
_OWN = 32
_LONGEST_ROW = 2**17  # The searches grow with the square of it.


def sort_rows(keys: Tensor) -> tuple[Tensor, Tensor]:
    """For `(S, B, N)` keys, which is at each place and the place of each, as `(S, B * N)` flat indices."""
    tables, batch, count = keys.shape
    order, places, run_keys, run_columns = keys.new_empty((4, tables, batch * count))
    if count > _LONGEST_ROW:
        release_launches()
        for index, row in enumerate(keys.view(-1, count)):
            torch.add(row.argsort(stable=True), index % batch * count, out=order.view(-1, count)[index])
        indices = torch.arange(batch * count, device=keys.device)
        return order, places.scatter_(1, order, indices.expand_as(order))
    programs, runs = tables * batch * blocks(count, _OWN), (run_keys, run_columns)
    _sort_runs.launch(programs, keys, *runs, count, RUN_BITS=_RUN_BITS, OWN=_OWN, OTHERS=64)
    _merge_runs.launch(programs, *runs, order, places, count, batch, RUN_BITS=_RUN_BITS, OWN=_OWN, RUNS=16)
    return order, places


@Kernel
def _sort_runs(
    keys: tl.tensor, run_keys: tl.tensor, run_columns: tl.tensor, count: tl.int32,
    RUN_BITS: tl.constexpr, OWN: tl.constexpr, OTHERS: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(count, OWN)
    row, start = (tl.program_id(0) // tiles).to(tl.int64) * count, tl.program_id(0) % tiles * OWN
    column, run = start + tl.arange(0, OWN), start >> RUN_BITS << RUN_BITS
    own = tl.load(keys + row + column, column < count, LAST_KEY)
    ahead = tl.zeros([OWN, OTHERS], tl.int32)
    first, stop = run + 0, tl.minimum(run + (1 << RUN_BITS), count)
    while first < stop:
        rival = first + tl.arange(0, OTHERS)[None, :]
        other = tl.load(keys + row + rival, rival < stop, LAST_KEY)
        ahead += tl.where(rival < column[:, None], other <= own[:, None], other < own[:, None]).to(tl.int32)
        first += OTHERS
    place = row + run + tl.sum(ahead, 1)
    tl.store(run_keys + place, own, column < count)
    tl.store(run_columns + place, column, column < count)


@Kernel
def _merge_runs(
    run_keys: tl.tensor, run_columns: tl.tensor, order: tl.tensor, places: tl.tensor, count: tl.int32,
    batch: tl.int64, RUN_BITS: tl.constexpr, OWN: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(count, OWN)
    index, start = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * OWN
    run_keys += index * count
    # The tile is flat so that a warp searches one run, for keys that lie close together.
    lane = tl.arange(0, RUNS * OWN)
    own = tl.load(run_keys + tl.minimum(start + lane % OWN, count - 1))
    own_run = start >> RUN_BITS << RUN_BITS
    ahead = tl.zeros([RUNS * OWN], tl.int32)
    first = 0
    while first < count:
        run = first + (lane // OWN << RUN_BITS)
        length = tl.where(run == own_run, 0, tl.minimum(count - run, 1 << RUN_BITS))
        passed, step = tl.zeros([RUNS * OWN], tl.int32), 1 << RUN_BITS
        while step > 0:
            within = passed + step <= length
            other = tl.load(run_keys + (run + passed + step - 1), within, 0)
            passed += tl.where(within & tl.where(run < own_run, other <= own, other < own), step, 0)
            step >>= 1
        ahead += passed
        first += RUNS << RUN_BITS

    slot, sample = start + tl.arange(0, OWN), index % batch * count
    place = slot - own_run + tl.sum(ahead.reshape(RUNS, OWN), 0)
    column = tl.load(run_columns + index * count + slot, slot < count, 0)
    tl.store(order + index * count + place, sample + column, slot < count)
    tl.store(places + index * count + column, sample + place, slot < count)
