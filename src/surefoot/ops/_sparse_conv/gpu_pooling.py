"""Max pooling in Triton. Its gradient gathers too, so it needs no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._sparse_conv.gpu_matrices import zero_sums
from surefoot.ops._sparse_conv.plan import TILE

_CHANNELS = 32


def max_pool(features: Tensor, rows: Tensor, offsets: Tensor, output: Tensor, winners: Tensor) -> None:
    _over_tiles(_max_pool, features, winners, rows, offsets, output)


def unpool(gradient: Tensor, winners: Tensor, rows: Tensor, offsets: Tensor, result: Tensor) -> None:
    _over_tiles(_unpool, gradient, winners, rows, offsets, result)


def _over_tiles(
    kernel: Kernel, values: Tensor, winners: Tensor, rows: Tensor, offsets: Tensor, result: Tensor
) -> None:
    (tiles, steps), channels = offsets.shape, values.shape[1]
    arguments = values, winners, rows, offsets, result, steps, channels
    kernel.launch(tiles * blocks(channels, _CHANNELS), *arguments, TILE=TILE, CHANNELS=_CHANNELS, warps=8)


@triton.jit
def _part(
    rows: tl.tensor, offsets: tl.tensor, steps: tl.tensor, channels: tl.tensor,
    TILE: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """This program's part of the plan, how many offsets it lists, and its channels."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(channels, CHANNELS)
    tile, channel = program // strips, program % strips * CHANNELS + tl.arange(0, CHANNELS)
    return (
        rows + tile * steps * TILE + tl.arange(0, TILE)[:, None],
        tl.load(offsets + tile * steps),
        channel[None, :],
    )


@Kernel
def _max_pool(
    features: tl.tensor, winners: tl.tensor, rows: tl.tensor, offsets: tl.tensor, output: tl.tensor,
    steps: tl.int64, channels: tl.int64, TILE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    rows, step, channel = _part(rows, offsets, steps, channels, TILE, CHANNELS)
    best, winner = zero_sums(features, TILE, CHANNELS), tl.full([TILE, CHANNELS], -1, tl.int32)
    while step > 0:
        read = tl.load(rows + step * TILE)
        given = (read >= 0) & (channel < channels)
        value = tl.load(features + read.to(tl.int64) * channels + channel, given, 0).to(best.dtype)
        wins = given & ((winner < 0) | (value >= best) | (value != value))
        best, winner = tl.where(wins, value, best), tl.where(wins, read, winner)
        step -= 1
    written = tl.load(rows)
    place, wanted = written.to(tl.int64) * channels + channel, (written >= 0) & (channel < channels)
    tl.store(output + place, best.to(output.dtype.element_ty), wanted)
    tl.store(winners + place, winner, wanted)


@Kernel
def _unpool(
    gradient: tl.tensor, winners: tl.tensor, rows: tl.tensor, offsets: tl.tensor, result: tl.tensor,
    steps: tl.int64, channels: tl.int64, TILE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    rows, step, channel = _part(rows, offsets, steps, channels, TILE, CHANNELS)
    written, sums = tl.load(rows), zero_sums(gradient, TILE, CHANNELS)
    while step > 0:
        read = tl.load(rows + step * TILE)
        place, given = read.to(tl.int64) * channels + channel, (read >= 0) & (channel < channels)
        won = given & (tl.load(winners + place, given, -1) == written)
        sums += tl.load(gradient + place, won, 0).to(sums.dtype)
        step -= 1
    wanted = (written >= 0) & (channel < channels)
    tl.store(result + written.to(tl.int64) * channels + channel, sums.to(result.dtype.element_ty), wanted)
