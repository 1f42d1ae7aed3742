"""The z-buffer in Triton.

A pixel's key is a distance's float32 bits above the point's index. Atomic minima and maxima of integers do
not depend on their order, so every run gives the same result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._visibility import arguments
from surefoot.ops._visibility.gpu_lenses import through_lens

_SWELL, _SWELL_RANGE = tl.constexpr(arguments.SWELL), tl.constexpr(arguments.SWELL_RANGE)
_NOTHING = tl.constexpr(2**63 - 1)
_WARP = tl.constexpr(32)
_PATCH_ROWS, _PATCH_COLUMNS = tl.constexpr(4), tl.constexpr(8)
_PIXELS_A_PROGRAM = 512
_SCRATCH_BYTES = 2**28


def find_seen(points: Tensor, cameras: Tensor, lens: int, usable: Tensor, seen: Tensor) -> None:
    count, (height, width) = len(points), usable.shape
    at_once = min(blocks(_SCRATCH_BYTES, 8 * height * width + 4 * count), len(cameras))
    buffer = points.new_empty((at_once, height, width), dtype=torch.int64)
    centres = points.new_empty((at_once, count), dtype=torch.int32)
    for some, images in zip(cameras.split(at_once), seen.split(at_once), strict=True):
        buffer.fill_(_NOTHING.value)
        _splat.launch(
            len(some) * blocks(count, _WARP.value),
            *(points, some, usable.view(torch.uint8), buffer, centres, count, height, width),
            LENS=lens,
            FIELDS=cameras.shape[1],
            warps=1,
        )
        programs, sizes = blocks(images.numel(), _PIXELS_A_PROGRAM), (count, height * width, images.numel())
        _enter_winners.launch(programs, buffer, centres, images, *sizes, BLOCK=_PIXELS_A_PROGRAM)


@Kernel
def _splat(
    points: tl.tensor, cameras: tl.tensor, usable: tl.tensor, buffer: tl.tensor, centres: tl.tensor,
    count: tl.int64, height: tl.int64, width: tl.int64,
    LENS: tl.constexpr, FIELDS: tl.constexpr,
) -> None:  # fmt: skip
    """A warp projects 32 points, then draws their splats one by one, since their areas differ widely."""
    program, warps = tl.program_id(0).to(tl.int64), tl.cdiv(count, _WARP)
    index, first, lane = program // warps, program % warps * _WARP, tl.arange(0, _WARP)
    camera, point = cameras + index * FIELDS, first + lane
    x, y, z = _into_camera(points + point * 3, point < count, camera)
    distance = tl.sqrt(x * x + y * y + z * z)
    kept = (point < count) & (distance > tl.load(camera + 20)) & (distance < tl.load(camera + 21))
    if LENS != 0:
        kept &= z > 0
    if tl.max(kept.to(tl.int32)) > 0:
        rows, columns, inverse = height.to(tl.float64), width.to(tl.float64), 1 / distance
        u, v, across, down = through_lens(
            camera + 12, x * inverse, y * inverse, z * inverse, rows, columns, LENS
        )
        kept &= (u + 0.5 >= 0) & (u + 0.5 < columns) & (v + 0.5 >= 0) & (v + 0.5 < rows)
        centre = (v + 0.5).to(tl.int32) * width + (u + 0.5).to(tl.int32)
        kept &= tl.load(usable + centre, kept, 0) != 0
        tl.store(centres + index * count + point, centre.to(tl.int32), kept)

        angle = (1 + _SWELL * tl.exp(-distance / _SWELL_RANGE)) * tl.load(camera + 19) * inverse
        left, right = _covered(u, angle * across, columns)
        top, bottom = _covered(v, angle * down, rows)
        bits = distance.to(tl.float32).to(tl.int32, bitcast=True)
        turn = tl.min(tl.where(kept, lane, _WARP))
        while turn < _WARP:
            chosen = lane == turn
            key = (_pick(bits, chosen).to(tl.int64) << 32) | (first + turn)
            splat = _pick(left, chosen), _pick(right, chosen), _pick(top, chosen), _pick(bottom, chosen)
            _draw(buffer + index * height * width, width, splat, key)
            turn = tl.min(tl.where(kept & (lane > turn), lane, _WARP))


@triton.jit
def _into_camera(point: tl.tensor, wanted: tl.tensor, pose: tl.tensor) -> tuple[tl.tensor, ...]:
    x = tl.load(point, wanted, 0.0) - tl.load(pose + 3)
    y = tl.load(point + 1, wanted, 0.0) - tl.load(pose + 7)
    z = tl.load(point + 2, wanted, 0.0) - tl.load(pose + 11)
    return (
        x * tl.load(pose) + y * tl.load(pose + 4) + z * tl.load(pose + 8),
        x * tl.load(pose + 1) + y * tl.load(pose + 5) + z * tl.load(pose + 9),
        x * tl.load(pose + 2) + y * tl.load(pose + 6) + z * tl.load(pose + 10),
    )


@triton.jit
def _covered(centre: tl.tensor, extent: tl.tensor, pixels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    half = tl.where(extent > 0, extent / 2, 0)
    low, high = centre - half + 0.5, centre + half + 1.5
    return tl.where(low > 0, low, 0).to(tl.int32), tl.where(high < pixels, high, pixels).to(tl.int32)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def _draw(image: tl.tensor, width: tl.tensor, splat: tl.tuple, key: tl.tensor) -> None:
    left, right, top, bottom = splat
    lane = tl.arange(0, _WARP)
    while top < bottom:
        row, start = top + lane // _PATCH_COLUMNS, left
        while start < right:
            column = start + lane % _PATCH_COLUMNS
            tl.atomic_min(image + row * width + column, key, (row < bottom) & (column < right), sem="relaxed")
            start += _PATCH_COLUMNS
        top += _PATCH_ROWS


@Kernel
def _enter_winners(
    buffer: tl.tensor, centres: tl.tensor, seen: tl.tensor,
    count: tl.int64, pixels: tl.int64, total: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(buffer + place, place < total, _NOTHING)
    camera, winner, won = place // pixels, key.to(tl.int32), key != _NOTHING
    centre = tl.load(centres + camera * count + winner, won, 0)
    tl.atomic_max(seen + camera * pixels + centre, winner, won, sem="relaxed")
