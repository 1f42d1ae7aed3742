"""Points in boxes in Triton.

One kernel checks the boxes and writes their *frames*: x, y, z, the three half sides, the cosine and the sine.
The others then need no trigonometry.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks

_FRAME = tl.constexpr(8)
_FRAMES_A_PROGRAM = 64
# Each side is shorter than the thread count, so Triton loads both in the layout of the store.
_TILE_ROWS, _TILE_COLUMNS = 32, 64
_STORE_BYTES = 8  # With 16, a thread's frames would not fit its registers.
_ENOUGH_PROGRAMS = 2048
_MOST_TILES_A_PROGRAM = 32
_POINTS_A_PROGRAM = 256


def mark_inside(points: Tensor, boxes: Tensor, inside: Tensor, real: torch.dtype, record: Tensor) -> None:
    frames = _frames(boxes, real, record)
    rows, columns = inside.shape
    strips = blocks(columns, _TILE_COLUMNS)
    tiles = min(blocks(rows, _TILE_ROWS) * strips // _ENOUGH_PROGRAMS + 1, _MOST_TILES_A_PROGRAM)
    span = tiles * _TILE_ROWS
    width = 1 if columns % _STORE_BYTES else _STORE_BYTES
    _mark_inside.launch(
        blocks(rows, span) * strips,
        points,
        frames,
        inside.view(torch.uint8),
        *points.stride(),
        rows,
        columns // width,
        span,
        AXES=boxes.shape[1] // 2,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
        WIDTH=width,
    )


def find_first(points: Tensor, boxes: Tensor, first: Tensor, real: torch.dtype, record: Tensor) -> None:
    _find_first.launch(
        blocks(points.shape[0], _POINTS_A_PROGRAM),
        points,
        _frames(boxes, real, record),
        first,
        *points.stride(),
        points.shape[0],
        boxes.shape[0],
        AXES=boxes.shape[1] // 2,
        BLOCK=_POINTS_A_PROGRAM,
        warps=2,
    )


def _frames(boxes: Tensor, real: torch.dtype, record: Tensor) -> Tensor:
    frames = boxes.new_empty((boxes.shape[0], _FRAME.value), dtype=real)
    _write_frames.launch(
        blocks(boxes.shape[0], _FRAMES_A_PROGRAM),
        boxes,
        frames,
        record,
        *boxes.stride(),
        boxes.shape[0],
        AXES=boxes.shape[1] // 2,
        BLOCK=_FRAMES_A_PROGRAM,
    )
    return frames


@Kernel
def _write_frames(
    boxes: tl.tensor, frames: tl.tensor, record: tl.tensor,
    row_stride: tl.int64, field_stride: tl.int64, count: tl.int64,
    AXES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    real = frames.dtype.element_ty
    box = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    slot = tl.arange(0, _FRAME)[None, :]
    is_centre, is_angle = slot < 3, slot >= 6
    is_side = (slot >= 3) & (slot < 6)
    field = tl.where(is_centre, slot, tl.where(is_angle, 2 * AXES, slot - 3 + AXES))
    given = (box < count) & (is_angle | (slot % 3 < AXES))
    value = tl.load(boxes + box * row_stride + field * field_stride, given, 0.0).to(real)

    bad = ~(tl.abs(value) < float("inf")) | (is_side & (value < 0))
    bits = value.to(tl.float64).to(tl.int64, bitcast=True)
    record_fault(record, bad & (slot < 7), box * (2 * AXES + 1) + field, bits)
    turned = tl.where(slot == 6, tl.cos(value), tl.sin(value))
    value = tl.where(is_angle, turned, tl.where(is_side, value * 0.5, value))
    tl.store(frames + box * _FRAME + slot, tl.where(bad, float("nan"), value), box < count)


@triton.jit
def _load_frame(frame: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        tl.load(frame), tl.load(frame + 1), tl.load(frame + 2), tl.load(frame + 3),
        tl.load(frame + 4), tl.load(frame + 5), tl.load(frame + 6), tl.load(frame + 7),
    )  # fmt: skip


@triton.jit
def _load_point(
    point: tl.tensor, stride: tl.tensor, wanted: tl.tensor, real: tl.constexpr, AXES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """In 2D the last coordinate is loaded twice and not used."""
    x, y = tl.load(point, wanted), tl.load(point + stride, wanted)
    return x.to(real), y.to(real), tl.load(point + (AXES - 1) * stride, wanted).to(real)


@triton.jit
def _holds(frame: tl.tuple, point: tl.tuple, AXES: tl.constexpr) -> tl.tensor:
    """NaN fails every comparison, which rules out bad boxes and points that are not finite."""
    centre_x, centre_y, centre_z, half_x, half_y, half_z, cos, sin = frame
    x, y = point[0] - centre_x, point[1] - centre_y
    holds = (tl.abs(x * cos + y * sin) <= half_x) & (tl.abs(y * cos - x * sin) <= half_y)
    if AXES == 3:
        holds &= tl.abs(point[2] - centre_z) <= half_z
    return holds


@Kernel
def _mark_inside(
    points: tl.tensor, frames: tl.tensor, inside: tl.tensor,
    row_stride: tl.int64, axis_stride: tl.int64, rows: tl.int64, vectors: tl.int64, span: tl.int64,
    AXES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a strip of boxes in registers, and runs `span` points past them."""
    columns = vectors * WIDTH  # Tells the compiler that rows are aligned for wide stores.
    strips = (columns + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    start = program // strips * span
    box = (program % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    frame = _load_frame(frames + tl.minimum(box, columns - 1) * _FRAME)

    row = tl.arange(0, ROWS)[:, None]
    sources = points + start * row_stride
    targets = inside + start * columns
    left = tl.minimum(span, rows - start).to(tl.int32)
    while left > 0:
        point = _load_point(
            sources + row * row_stride, axis_stride, row < left, frames.dtype.element_ty, AXES
        )
        holds = _holds(frame, point, AXES)
        tl.store(targets + (row * columns + box), holds.to(tl.uint8), (row < left) & (box < columns))
        sources += ROWS * row_stride
        targets += ROWS * columns
        left -= ROWS


@Kernel
def _find_first(
    points: tl.tensor, frames: tl.tensor, first: tl.tensor,
    row_stride: tl.int64, axis_stride: tl.int64, rows: tl.int64, boxes: tl.int64,
    AXES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    point = _load_point(points + row * row_stride, axis_stride, row < rows, frames.dtype.element_ty, AXES)
    found = tl.full([BLOCK], -1, tl.int64)
    left = boxes
    while left > 0:  # Backwards, so that the lowest is kept.
        for back in tl.static_range(1, 5):
            box = tl.maximum(left - back, 0)
            found = tl.where(_holds(_load_frame(frames + box * _FRAME), point, AXES), box, found)
        left -= 4
    tl.store(first + row, found, row < rows)
