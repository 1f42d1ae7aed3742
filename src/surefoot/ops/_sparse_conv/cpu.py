"""Sparse convolution on the CPU: for each offset, gather its pairs' rows, multiply, and add.

Tiles mean nothing here, so a plan keeps the rows in order and lists every offset.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype
from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._coords.cpu import slot_of, words_of
from surefoot.ops._sparse_conv.cpu_grids import claim_cells, copy_dense, write_cells
from surefoot.ops._sparse_conv.plan import TILE, TO_FINE, Epilogue, Pairs, Plan

__all__ = ["claim_cells", "copy_dense", "write_cells"]

_NANOSECONDS_A_LOOKUP = 15
_LEAST, _MOST = -(2**31), 2**31 - 1


def write_plan(
    table: Tensor,
    read: Tensor,
    written: Tensor,
    real: Tensor | None,
    geometry: list[int],
    way: int,
    plan: Plan,
) -> None:
    (volume, tiles), to_fine = plan.counts.shape, way == TO_FINE
    _, stride, padding, dilation = np.array(geometry).reshape(4, 3)
    shifts = np.indices(geometry[:3]).reshape(3, -1).T * dilation - padding
    plan.offsets.numpy()[:] = [volume, *range(volume)]
    parallel_for(
        _write_rows,
        tiles,
        *(
            table.numpy(),
            words_of(read),
            written[:real].numpy(),
            np.ascontiguousarray(shifts),
            stride,
            to_fine,
        ),
        *(plan.rows.numpy(), plan.counts.numpy()),
        nanoseconds_each=_NANOSECONDS_A_LOOKUP * volume * TILE,
    )


def write_pairs(plan: Plan, pairs: Pairs) -> None:
    _write_pairs(plan.rows.numpy(), pairs.rows.zero_().numpy(), pairs.starts.numpy())


def convolve(
    features: Tensor, weight: Tensor, rows: Tensor, _offsets: Tensor, count: int, mirrored: bool,
    epilogue: Epilogue | None = None, _real: Tensor | None = None,
) -> Tensor:  # fmt: skip
    real = arithmetic_dtype(features)
    values, matrices = features.detach().to(real), weight.detach().to(real)
    output = values.new_zeros((count, weight.shape[2]))
    with torch.autocast("cpu", enabled=False):
        for offset, read, written in _by_offset(_pairs_of(rows)):
            products = values.index_select(0, read) @ matrices[-1 - offset if mirrored else offset]
            arrays = output.numpy(), written.numpy(), products.numpy()
            parallel_for(_add_rows, len(read), *arrays, nanoseconds_each=weight.shape[2] / 2)
    if epilogue:
        scale, shift, mean, variance = (one.detach().to(real) for one in epilogue.norm)
        scale = scale * (variance + epilogue.eps).rsqrt()
        torch.addcmul(shift - mean * scale, output, scale, out=output)
        (output if epilogue.residual is None else output.add_(epilogue.residual)).relu_()
    return output.to(features.dtype)


def weight_gradient(
    features: Tensor, gradient: Tensor, pairs: Pairs, transposed: bool, result: Tensor
) -> None:
    values, gradient = (tensor.detach().to(arithmetic_dtype(features)) for tensor in (features, gradient))
    result.zero_()
    with torch.autocast("cpu", enabled=False):
        for offset, fine, coarse in _by_offset(pairs):
            read, written = (coarse, fine) if transposed else (fine, coarse)
            result[offset] = values.index_select(0, read).T @ gradient.index_select(0, written)


def max_pool(features: Tensor, rows: Tensor, _offsets: Tensor, output: Tensor, winners: Tensor) -> None:
    output.zero_()
    winners.fill_(-1)
    for _, read, written in reversed(list(_by_offset(_pairs_of(rows)))):
        value, best, winner = features.detach()[read], output[written], winners[written]
        wins = (winner < 0) | (value >= best) | value.isnan()
        output[written], winners[written] = value.where(wins, best), read[:, None].where(wins, winner)


def unpool(gradient: Tensor, winners: Tensor, _rows: Tensor, _offsets: Tensor, result: Tensor) -> None:
    sums = result.new_zeros((len(result) + 1, result.shape[1]), dtype=arithmetic_dtype(result))
    result.copy_(sums.scatter_add_(0, winners.long() + 1, gradient.detach().to(sums.dtype))[1:])


def _pairs_of(rows: Tensor) -> Pairs:
    pairs = Pairs(rows.new_empty((2, rows.numel())), rows.new_empty(rows.shape[1], dtype=torch.int64))
    _write_pairs(rows.numpy(), pairs.rows.numpy(), pairs.starts.numpy())
    return pairs


def _by_offset(pairs: Pairs) -> Iterator[tuple[int, Tensor, Tensor]]:
    lengths = pairs.starts.diff().tolist()
    first, second = (rows[: sum(lengths)].split(lengths) for rows in pairs.rows)
    return ((offset, first[offset], second[offset]) for offset, length in enumerate(lengths) if length)


@cpu_kernel
def _neighbour(value: int, shift: int, stride: int, to_fine: bool) -> int:
    """Past the int32 range if there is none."""
    if not to_fine:
        return value * stride + shift
    return (value - shift) // stride if (value - shift) % stride == 0 else _MOST + 1


@cpu_kernel
def _write_rows(
    start: int, stop: int, table: np.ndarray, words: np.ndarray, written: np.ndarray,
    shifts: np.ndarray, stride: np.ndarray, to_fine: bool, rows: np.ndarray, counts: np.ndarray,
) -> None:  # fmt: skip
    rows[start:stop], counts[:, start:stop] = -1, 0
    for row in range(start * TILE, min(stop * TILE, len(written))):
        tile, lane, sample = row // TILE, row % TILE, np.int64(written[row, 0]) & 0xFFFFFFFF
        rows[tile, 0, lane] = row
        for offset in range(len(shifts)):
            x = _neighbour(written[row, 1], shifts[offset, 0], stride[0], to_fine)
            y = _neighbour(written[row, 2], shifts[offset, 1], stride[1], to_fine)
            z = _neighbour(written[row, 3], shifts[offset, 2], stride[2], to_fine)
            if min(x, y, z) >= _LEAST and max(x, y, z) <= _MOST:
                found = table[slot_of(table, words, x << 32 | sample, z << 32 | y & 0xFFFFFFFF)]
                rows[tile, 1 + offset, lane] = found
                counts[offset, tile] += found >= 0


@cpu_kernel
def _write_pairs(rows: np.ndarray, pairs: np.ndarray, starts: np.ndarray) -> None:
    starts[0] = place = 0
    for offset in range(1, len(starts)):
        for tile in range(len(rows)):
            for lane in range(TILE):
                if rows[tile, offset, lane] >= 0:
                    pairs[0, place], pairs[1, place] = rows[tile, offset, lane], rows[tile, 0, lane]
                    place += 1
        starts[offset] = place


@cpu_kernel
def _add_rows(start: int, stop: int, output: np.ndarray, rows: np.ndarray, products: np.ndarray) -> None:
    """An offset reaches no row twice, so threads do not collide."""
    for pair in range(start, stop):
        target, source = output[rows[pair]], products[pair]
        for channel in range(len(source)):
            target[channel] += source[channel]
