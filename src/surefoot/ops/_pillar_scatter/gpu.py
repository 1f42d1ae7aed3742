"""The pillar scatter in Triton. Rows claim their places first, so that a clash is found."""

import torch
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks

_BLOCK = 128
_ROWS, _CHANNELS = 32, 64


def scatter(features: Tensor, cells: Tensor, canvas: Tensor, places: Tensor, record: Tensor) -> None:
    count, channels = features.shape
    owners = cells.new_full((max(canvas.shape[:3].numel(), 1),), count, dtype=torch.int64)
    programs, sizes = blocks(count, _BLOCK), (*cells.stride(), count, *canvas.shape[:3])
    _claim.launch(programs, cells, places, owners, record, *sizes, COLUMNS=cells.shape[1], BLOCK=_BLOCK)
    _find_clashes.launch(programs, places, owners, record, count, BLOCK=_BLOCK)
    if canvas.numel():
        programs = blocks(count, _ROWS) * blocks(channels, _CHANNELS)
        _copy.launch(
            programs,
            features,
            places,
            canvas,
            *features.stride(),
            count,
            channels,
            ROWS=_ROWS,
            CHANNELS=_CHANNELS,
        )


@Kernel
def _claim(
    cells: tl.tensor, places: tl.tensor, owners: tl.tensor, record: tl.tensor,
    row_stride: tl.int64, column_stride: tl.int64,
    count: tl.int64, clouds: tl.int64, height: tl.int64, width: tl.int64,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    cell, given = cells + row * row_stride, row < count
    first = tl.load(cell, given, -1).to(tl.int64)
    x = tl.load(cell + (COLUMNS - 3) * column_stride, given, -1).to(tl.int64)
    y = tl.load(cell + (COLUMNS - 2) * column_stride, given, -1).to(tl.int64)
    z = tl.load(cell + (COLUMNS - 1) * column_stride, given, -1).to(tl.int64)
    cloud, real = first * (COLUMNS - 3), (first & x & y & z) != -1

    bad_cloud, bad_x = (cloud < 0) | (cloud >= clouds), (x < 0) | (x >= width)
    bad = bad_cloud | bad_x | (y < 0) | (y >= height)
    field = tl.where(bad_cloud, 0, tl.where(bad_x, 1, 2))
    record_fault(record, real & bad, row * 4 + field, tl.where(bad_cloud, cloud, tl.where(bad_x, x, y)))
    place = tl.where(bad, -1, (cloud * height + y) * width + x)
    tl.store(places + row, place, given)
    tl.atomic_min(owners + place, row, ~bad, sem="relaxed")


@Kernel
def _find_clashes(
    places: tl.tensor, owners: tl.tensor, record: tl.tensor, count: tl.int64, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + row, row < count, -1)
    owner = tl.load(owners + place, place >= 0, 0)
    clashes = (place >= 0) & (owner != row)
    record_fault(record, clashes, row * 4 + 3, owner)
    tl.store(places + row, -1, clashes)


@Kernel
def _copy(
    features: tl.tensor, places: tl.tensor, canvas: tl.tensor,
    row_stride: tl.int64, channel_stride: tl.int64, count: tl.int64, channels: tl.int64,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(channels, CHANNELS)
    row = (program // strips * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (program % strips * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    place = tl.load(places + row, row < count, -1)
    wanted = (place >= 0) & (channel < channels)
    values = tl.load(features + row * row_stride + channel * channel_stride, wanted)
    tl.store(canvas + place * channels + channel, values, wanted)
