"""Points in boxes in Triton, in one launch.

A program works out the *frames* of its own boxes: x, y, z, the three half sides, the cosine and the sine.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks

# Each side is shorter than the thread count, so Triton loads both in the layout of the store.
_TILE_ROWS, _TILE_COLUMNS = 32, 64
_STORE_BYTES = 8  # With 16, a thread's frames would not fit its registers.
_ENOUGH_PROGRAMS = 1024
_MOST_TILES_A_PROGRAM = 32
_POINTS_A_PROGRAM = 64


def mark_inside(points: Tensor, boxes: Tensor, inside: Tensor, real: torch.dtype, record: Tensor) -> None:
    rows, columns = inside.shape
    strips = blocks(columns, _TILE_COLUMNS)
    span = _TILE_ROWS * min(rows // _TILE_ROWS * strips // _ENOUGH_PROGRAMS + 1, _MOST_TILES_A_PROGRAM)
    width = 1 if columns % _STORE_BYTES else _STORE_BYTES
    _mark_inside.launch(
        blocks(rows or 1, span) * strips,  # Boxes are checked even if there are no points.
        *(points, boxes, inside, record, *points.stride(), *boxes.stride(), rows, columns // width, span),
        AXES=boxes.shape[1] // 2,
        DOUBLE=real == torch.float64,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
        WIDTH=width,
    )


def find_first(points: Tensor, boxes: Tensor, first: Tensor, real: torch.dtype, record: Tensor) -> None:
    rows, (count, width) = points.shape[0], boxes.shape
    _find_first.launch(
        blocks(rows or 1, _POINTS_A_PROGRAM),
        *(points, boxes, first, record, *points.stride(), *boxes.stride(), rows, count),
        AXES=width // 2,
        DOUBLE=real == torch.float64,
        ROWS=_POINTS_A_PROGRAM,
        COLUMNS=16,
    )


@triton.jit
def _load_frames(
    boxes: tl.tensor, box: tl.tensor, count: tl.tensor, strides: tl.tuple, record: tl.tensor,
    reports: tl.tensor, real: tl.constexpr, AXES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A box that is bad, or past the last, gets an x of NaN. In 2D, z and its half side are not used."""
    given: tl.tuple = ()
    for field in tl.static_range(2 * AXES + 1):
        given += (tl.load(boxes + box * strides[0] + field * strides[1], box < count, 0.0).to(real),)
    bad_field, bad_value = tl.full(box.shape, -1, tl.int32), tl.zeros(box.shape, real)
    for field in tl.static_range(2 * AXES, -1, -1):
        bad = ~(tl.abs(given[field]) < float("inf"))
        if field >= AXES and field < 2 * AXES:
            bad |= given[field] < 0
        bad_field, bad_value = tl.where(bad, field, bad_field), tl.where(bad, given[field], bad_value)
    if reports:
        bits = bad_value.to(tl.float64).to(tl.int64, bitcast=True)
        record_fault(record, bad_field >= 0, box * (2 * AXES + 1) + bad_field, bits)
    x, angle = tl.where((bad_field < 0) & (box < count), given[0], float("nan")), given[2 * AXES]
    halves = given[AXES] * 0.5, given[AXES + 1] * 0.5, given[2 * AXES - 1] * 0.5
    return x, given[1], given[AXES - 1], halves[0], halves[1], halves[2], tl.cos(angle), tl.sin(angle)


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
    points: tl.tensor, boxes: tl.tensor, inside: tl.tensor, record: tl.tensor,
    row_stride: tl.int64, axis_stride: tl.int64, box_stride: tl.int64, field_stride: tl.int64,
    rows: tl.int64, vectors: tl.int64, span: tl.int64,
    AXES: tl.constexpr, DOUBLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a strip of boxes in registers, and runs `span` points past them."""
    real: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    columns = vectors * WIDTH  # Tells the compiler that rows are aligned for wide stores.
    strips = (columns + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    start = program // strips * span
    box = (program % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    frame = _load_frames(boxes, box, columns, (box_stride, field_stride), record, start == 0, real, AXES)

    row = tl.arange(0, ROWS)[:, None]
    sources = points + start * row_stride
    targets = inside + start * columns
    left = tl.minimum(span, rows - start).to(tl.int32)
    while left > 0:
        holds = _holds(
            frame, _load_point(sources + row * row_stride, axis_stride, row < left, real, AXES), AXES
        )
        tl.store(targets + (row * columns + box), holds, (row < left) & (box < columns))
        sources += ROWS * row_stride
        targets += ROWS * columns
        left -= ROWS


@Kernel
def _find_first(
    points: tl.tensor, boxes: tl.tensor, first: tl.tensor, record: tl.tensor,
    row_stride: tl.int64, axis_stride: tl.int64, box_stride: tl.int64, field_stride: tl.int64,
    rows: tl.int64, count: tl.int64,
    AXES: tl.constexpr, DOUBLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    start = tl.program_id(0).to(tl.int64) * ROWS
    row = start + tl.arange(0, ROWS)[:, None]
    point = _load_point(points + row * row_stride, axis_stride, row < rows, real, AXES)
    strip = ((count + COLUMNS - 1) // COLUMNS).to(tl.int32)
    found = tl.full([ROWS, COLUMNS], strip, tl.int32)
    while strip > 0:  # Backwards, so that the lowest is kept.
        strip -= 1
        box = strip.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        frame = _load_frames(boxes, box, count, (box_stride, field_stride), record, start == 0, real, AXES)
        found = tl.where(_holds(frame, point, AXES), strip, found)
    lowest = tl.min(found.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :], 1, keep_dims=True)
    tl.store(first + row, tl.where(lowest < count, lowest, -1), row < rows)
