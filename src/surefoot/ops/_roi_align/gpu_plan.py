"""Checking RoIs and planning their samples in Triton, and reading that plan."""

import struct

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._roi_align import plan as fields
from surefoot.ops._roi_align.gpu_pyramid import padded, pick
from surefoot.ops._roi_align.plan import Sampling

_BLOCK = 32
_FARTHEST = tl.constexpr(fields.FARTHEST)
_FAULT_COLUMNS = tl.constexpr(fields.FAULT_COLUMNS)
_FIELDS = tl.constexpr(fields.FIELDS)
X, Y, COS, SIN, STEP_ACROSS, STEP_DOWN, ACROSS, DOWN, IMAGE, LEVEL, REACH_X, REACH_Y = map(
    tl.constexpr, range(fields.FIELDS)
)
# Floats travel as their bits, since Triton's interpreter rounds float arguments to float32.
_FLOATS, _BITS = (struct.Struct(f"{fields.MOST_LEVELS + 1}{kind}") for kind in "dq")


def make_plan(
    features: list[Tensor],
    rois: Tensor,
    levels: Tensor | None,
    sampling: Sampling,
    plan: Tensor,
    record: Tensor,
) -> None:
    count = rois.shape[0]
    _make_plan.launch(
        blocks(count, _BLOCK),
        *(rois.contiguous(), None if levels is None else levels.contiguous(), plan, record),
        *(
            count,
            features[0].shape[0],
            sampling.height,
            sampling.width,
            sampling.ratio,
            int(sampling.aligned),
        ),
        *_BITS.unpack(_FLOATS.pack(sampling.canonical_cells, *padded(sampling.scales, 1.0))),
        *padded([maps.shape[2] + maps.shape[3] + fields.SPARE_CELLS for maps in features], 0),
        LEVELS=len(features),
        BLOCK=_BLOCK,
        warps=1,
    )


@triton.jit
def load_grid(roi: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """The sampling grid of the RoI whose first field `roi` points at."""
    return (
        tl.load(roi + count * X),
        tl.load(roi + count * Y),
        tl.load(roi + count * COS),
        tl.load(roi + count * SIN),
        tl.load(roi + count * STEP_ACROSS),
        tl.load(roi + count * STEP_DOWN),
        tl.load(roi + count * ACROSS).to(tl.int32),
        tl.load(roi + count * DOWN).to(tl.int32),
    )


@triton.jit
def sample_at(
    i: tl.tensor, j: tl.tensor, grid: tl.tuple, bin_rows: tl.tensor, bin_columns: tl.tensor,
    height: tl.tensor, width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Whether sample `(i, j)` of a RoI counts, and its `y` and `x` clamped to the map."""
    cx, cy, cos, sin, step_across, step_down, across, down = grid
    u = (2 * j + 1 - across * bin_columns).to(cx.dtype) * (0.5 * step_across)
    v = (2 * i + 1 - down * bin_rows).to(cx.dtype) * (0.5 * step_down)
    x, y = cx + u * cos - v * sin, cy + u * sin + v * cos
    right, bottom = width.to(cx.dtype), height.to(cx.dtype)
    near = (x >= -1) & (x <= right) & (y >= -1) & (y <= bottom)
    return near, tl.minimum(tl.maximum(y, 0.0), bottom - 1), tl.minimum(tl.maximum(x, 0.0), right - 1)


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _clamp(value: tl.tensor, least: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, least), _FARTHEST)


@Kernel
def _make_plan(
    rois: tl.tensor, levels: tl.tensor, plan: tl.tensor, record: tl.tensor,
    count: tl.int64, images: tl.int64, bin_rows: tl.int32, bin_columns: tl.int32, ratio: tl.int32,
    aligned: tl.int32, canonical_cells: tl.int64,
    scale0: tl.int64, scale1: tl.int64, scale2: tl.int64,
    scale3: tl.int64, scale4: tl.int64, scale5: tl.int64,
    most0: tl.int64, most1: tl.int64, most2: tl.int64, most3: tl.int64, most4: tl.int64, most5: tl.int64,
    LEVELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    scales = (scale0, scale1, scale2, scale3, scale4, scale5)
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = row < count
    image = tl.load(rois + row * 6, inside, 0.0).to(tl.float64)
    cx = tl.load(rois + row * 6 + 1, inside, 0.0).to(tl.float64)
    cy = tl.load(rois + row * 6 + 2, inside, 0.0).to(tl.float64)
    w = tl.load(rois + row * 6 + 3, inside, 0.0).to(tl.float64)
    h = tl.load(rois + row * 6 + 4, inside, 0.0).to(tl.float64)
    theta = tl.load(rois + row * 6 + 5, inside, 0.0).to(tl.float64)
    if levels is None:
        level = tl.zeros([BLOCK], tl.float64)
        cells = _from_bits(canonical_cells)
        for index in tl.static_range(1, LEVELS):
            level += (w * h * _from_bits(scales[index]) * _from_bits(scales[index]) >= cells * cells).to(
                tl.float64
            )
    else:
        level = tl.load(levels + row, inside, 0).to(tl.float64)
    scale = _from_bits(pick(level, scales, LEVELS))
    longest = pick(level, (most0, most1, most2, most3, most4, most5), LEVELS).to(tl.float64)

    values = (image, cx, cy, w, h, theta, level)
    bad_column, bad_value = tl.full([BLOCK], -1, tl.int32), tl.zeros([BLOCK], tl.float64)
    for column in tl.static_range(_FAULT_COLUMNS):
        value = values[column]
        good = tl.abs(value) < float("inf")
        if column == 0:
            good &= (value >= 0) & (value < images.to(tl.float64)) & (value == tl.floor(value))
        elif column == 3 or column == 4:
            good &= (value >= 0) & ((ratio > 0) | (value * scale <= longest))
        elif column == 6:
            good &= (value >= 0) & (value < LEVELS)
        first = (bad_column < 0) & ~good
        bad_column, bad_value = tl.where(first, column, bad_column), tl.where(first, value, bad_value)
    bad = inside & (bad_column >= 0)
    record_fault(record, bad, row * _FAULT_COLUMNS + bad_column, bad_value.to(tl.int64, bitcast=True))

    shift, least = 0.5 * aligned.to(tl.float64), 1 - aligned.to(tl.float64)
    w, h = _clamp(w * scale, least), _clamp(h * scale, least)
    cos, sin = tl.cos(theta), tl.sin(theta)
    across = tl.where(ratio > 0, ratio.to(tl.float64), tl.ceil(w / bin_columns.to(tl.float64)))
    down = tl.where(ratio > 0, ratio.to(tl.float64), tl.ceil(h / bin_rows.to(tl.float64)))
    planned = (
        _clamp(cx * scale - shift, -_FARTHEST), _clamp(cy * scale - shift, -_FARTHEST), cos, sin,
        w / tl.maximum(across * bin_columns, 1.0), h / tl.maximum(down * bin_rows, 1.0), across, down,
        image, level, (w * tl.abs(cos) + h * tl.abs(sin)) / 2, (w * tl.abs(sin) + h * tl.abs(cos)) / 2,
    )  # fmt: skip
    for field in tl.static_range(_FIELDS):
        tl.store(plan + count * field + row, tl.where(bad, 0.0, planned[field]), inside)
