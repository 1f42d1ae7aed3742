"""`points.py` in Triton, and the kernel that decodes the candidates for NMS."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._proposals.gpu_decode import in_le90
from surefoot.ops._proposals.gpu_select import select_best
from surefoot.ops._soft_labels import points

BLOCK, CLASSES = tl.constexpr(128), tl.constexpr(8)  # A program's points, and their logits in one step.
MOST_LOG_DISTANCE = tl.constexpr(float(points.MOST_LOG_DISTANCE))


def decode_best(
    logits: Tensor, raw: Tensor, rows: int, columns: int, exponential: bool, threshold: float,
    found: Sequence[Tensor],
) -> None:  # fmt: skip
    (batch, count, classes), most = logits.shape, found[0].shape[1]
    pairs = select_best(logits.view(batch, count * classes, 1), (1, count, 1, classes), most, most)
    _decode_pairs.launch(
        blocks(pairs.numel(), BLOCK.value),
        *(
            logits,
            raw,
            pairs,
            *found,
            pairs.numel(),
            most,
            classes,
            rows,
            columns,
            int(exponential),
            threshold,
        ),
        WIDTH=raw.shape[2],
    )


@triton.jit
def level_start(level: tl.tensor, cells: tl.tensor) -> tl.tensor:
    """The levels have 16, 4 and 1 times the `cells` of the coarsest. Level 3 starts the next image."""
    return (64 - (64 >> 2 * level)) // 3 * cells


@triton.jit
def place_of(point: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Its x, y and stride."""
    cells = rows * columns
    level = (point >= 16 * cells).to(tl.int32) + (point >= 20 * cells).to(tl.int32)
    cell, across, stride = point - level_start(level, cells), columns << (2 - level), 8 << level
    return (
        (cell % across * stride).to(tl.float32),
        (cell // across * stride).to(tl.float32),
        stride.to(tl.float32),
    )


@triton.jit
def load_row(first: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for column in tl.static_range(WIDTH):
        values += (tl.load(first + column, mask, 0.0).to(tl.float32),)
    return values


@triton.jit
def decode(raw: tl.tuple, place: tl.tuple, exponential: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`(cx, cy, w, h, theta, cos, sin)`, then the four distances. NaN stays NaN."""
    distances: tl.tuple = ()
    for side in tl.static_range(4):
        power = tl.exp(tl.where(raw[side] > MOST_LOG_DISTANCE, MOST_LOG_DISTANCE, raw[side]))
        distances += (tl.where(exponential != 0, power, raw[side]) * place[2],)
    left, top, right, bottom = distances
    along, across = (right - left) / 2, (bottom - top) / 2
    if WIDTH == 5:
        angle, cos, sin = raw[4], tl.cos(raw[4]), tl.sin(raw[4])
        along, across = along * cos - across * sin, across * cos + along * sin
    else:
        angle, cos, sin = tl.zeros_like(left), tl.zeros_like(left) + 1, tl.zeros_like(left)
    return (
        place[0] + along,
        place[1] + across,
        left + right,
        top + bottom,
        angle,
        cos,
        sin,
        left,
        top,
        right,
        bottom,
    )


@triton.jit
def entropy(logits: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.maximum(logits, 0.0) - logits * wanted + tl.log(1 + tl.exp(-tl.abs(logits)))


@triton.jit
def quality_focal_loss(logits: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    error = 1 / (1 + tl.exp(-logits)) - wanted
    return entropy(logits, wanted) * error * error


@triton.jit
def class_loss(
    logits: tl.tensor, point: tl.tensor, inside: tl.tensor, classes: tl.tensor, label: tl.tensor,
    quality: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Of each point, which should score `quality` for its `label` and 0 for the other classes."""
    total, first = tl.zeros([BLOCK, CLASSES], tl.float32), 0
    while first < classes:
        own = first + tl.arange(0, CLASSES)[None, :]
        there = inside[:, None] & (own < classes)
        values = tl.load(logits + point[:, None] * classes + own, there, 0.0).to(tl.float32)
        wanted = tl.where(own == label[:, None], quality[:, None], 0.0)
        total += tl.where(there, quality_focal_loss(values, wanted), 0.0)
        first += CLASSES
    return tl.sum(total, 1)


@Kernel
def _decode_pairs(
    logits: tl.tensor, raw: tl.tensor, pairs: tl.tensor,
    boxes: tl.tensor, scores: tl.tensor, labels: tl.tensor, valid: tl.tensor, points: tl.tensor,
    slots: tl.int64, most: tl.int64, classes: tl.int64, rows: tl.int32, columns: tl.int32,
    exponential: tl.int32, threshold: tl.float32, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, start = slot < slots, slot // most * level_start(3, rows * columns)
    pair = tl.load(pairs + slot, inside, 0)
    point = pair // classes
    score = 1 / (1 + tl.exp(-tl.load(logits + start * classes + pair, inside, 0.0).to(tl.float32)))
    own = load_row(raw + (start + point) * WIDTH, inside, WIDTH)
    x, y, w, h, angle = decode(own, place_of(point.to(tl.int32), rows, columns), exponential, WIDTH)[:5]
    tl.store(scores + slot, score, inside)
    tl.store(labels + slot, pair - point * classes, inside)
    tl.store(valid + slot, ~((score <= threshold) | (w <= 0) | (h <= 0)), inside)
    tl.store(points + slot, point, inside)
    box = in_le90(x, y, w, h, angle) if WIDTH == 5 else (x - w / 2, y - h / 2, x + w / 2, y + h / 2)
    for column in tl.static_range(WIDTH):
        tl.store(boxes + slot * WIDTH + column, box[column], inside)
