"""Triton kernels that pass once over the classes of each output pixel.

A tile lies between two source rows, so a thread loads four logits a class for all its pixels. It keeps a
running maximum and sum, and threads meet only after the last class. Triton deals threads out from the first
axis, so `(LANES, COLUMNS, ROWS)` puts the rows in registers.
"""

import triton
import triton.language as tl

from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel
from surefoot.ops._resize.axis_gpu import cell_of, cell_start, lerp, neighbours, share_after
from surefoot.ops._segmentation.gpu_logits import fast_exp, load_logits, strides


@triton.jit
def locate_tile(
    logits: tl.tensor, classes: tl.tensor, rows: tl.tuple, columns: tl.tuple, bands: tl.tensor,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tuple]:  # fmt: skip
    """Whether this program has pixels; their flat positions and mask, `(1, COLUMNS, ROWS)`; their sources."""
    real: tl.constexpr = tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    h, height, w, width = rows[0], rows[1], columns[0], columns[1]
    program = tl.program_id(0).to(tl.int64)
    tiles_across = (width + COLUMNS - 1) // COLUMNS
    band = program // tiles_across
    image = band // bands // (h + 1)
    y_cell = band // bands % (h + 1) - 1
    y_start, y_stop = cell_start(y_cell, rows) + band % bands * ROWS, cell_start(y_cell + 1, rows)
    y = y_start + tl.arange(0, ROWS)[None, None, :]
    x = program % tiles_across * COLUMNS + tl.arange(0, COLUMNS)[None, :, None]
    x_cell = cell_of(x, columns)

    class_stride, pixel_stride = strides(classes, h, w, CHANNELS_LAST)
    top, bottom = neighbours(y_cell, rows)
    left, right = neighbours(x_cell, columns)
    origin = logits + image * classes * h * w
    sources = (
        origin + (top * w + left) * pixel_stride,
        origin + (top * w + right) * pixel_stride,
        origin + (bottom * w + left) * pixel_stride,
        origin + (bottom * w + right) * pixel_stride,
        class_stride,
        share_after(x, x_cell, columns, real),
        share_after(y, y_cell, rows, real),
    )
    return y_start < y_stop, (image * height + y) * width + x, (y < y_stop) & (x < width), sources


@triton.jit
def interpolate(sources: tl.tuple, c: tl.tensor, mask: tl.tensor) -> tl.tensor:
    top_left, top_right, bottom_left, bottom_right, class_stride, across, down = sources
    offset = c.to(tl.int64) * class_stride
    top = lerp(load_logits(top_left + offset, mask), load_logits(top_right + offset, mask), across)
    bottom = lerp(load_logits(bottom_left + offset, mask), load_logits(bottom_right + offset, mask), across)
    return lerp(top, bottom, down)


@triton.jit
def _scan_classes(
    sources: tl.tuple, classes: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each pixel's best class, its logit, and the sum of `exp(logit - best logit)`."""
    real: tl.constexpr = sources[6].dtype
    lane = tl.arange(0, LANES)[:, None, None]
    highest = tl.full([LANES, COLUMNS, ROWS], -float("inf"), real)
    total = tl.zeros([LANES, COLUMNS, ROWS], real)
    best = tl.zeros([LANES, COLUMNS, ROWS], tl.int32)
    count = classes.to(tl.int32)
    first = 0
    while first < count:
        c = first + lane
        value = interpolate(sources, c, c < count)
        # One exponential serves both cases: it scales the new term, or all the earlier ones.
        ratio = fast_exp(-tl.abs(value - highest))
        higher = value > highest
        total = tl.where(higher, total * ratio + 1, total + ratio)
        best = tl.where(higher, c, best)
        highest = tl.where(higher, value, highest)
        first += LANES
    if LANES > 1:
        overall = tl.max(highest, 0, keep_dims=True)
        total = tl.sum(total * fast_exp(highest - overall), 0, keep_dims=True)
        best = tl.min(tl.where(highest == overall, best, count), 0, keep_dims=True)
        best = tl.minimum(best, count - 1)  # Among NaNs a lane past the last class can win.
        highest = overall
    return best, highest, total


@triton.jit
def _load_labels(
    pointers: tl.tensor, inside: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Labels and which of them count."""
    label = tl.load(pointers, inside, 0).to(tl.int64)
    return label.to(tl.int32), inside & (label != ignore_index) & (label >= 0) & (label < classes)


@Kernel
def find_bad_labels(
    target: tl.tensor, record: tl.tensor, count: tl.int64, classes: tl.int64, ignore_index: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    label = tl.load(target + position, position < count, 0).to(tl.int64)
    record_fault(record, (label != ignore_index) & ((label < 0) | (label >= classes)), position, label)


@Kernel
def cross_entropy(
    logits: tl.tensor, target: tl.tensor, weight: tl.tensor, normalizers: tl.tensor, pixel_losses: tl.tensor,
    sums: tl.tensor, ignore_index: tl.int64, dropped_up_to: tl.float32, classes: tl.int64,
    h: tl.int64, height: tl.int64, y_step: tl.int64, y_offset: tl.int64, y_unit: tl.int64,
    w: tl.int64, width: tl.int64, x_step: tl.int64, x_offset: tl.int64, x_unit: tl.int64, bands: tl.int64,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = (h, height, y_step, y_offset, y_unit), (w, width, x_step, x_offset, x_unit)
    any_pixels, position, inside, sources = locate_tile(
        logits, classes, rows, columns, bands, CHANNELS_LAST, ROWS, COLUMNS
    )
    real: tl.constexpr = sums.dtype.element_ty
    slot = tl.arange(0, 4)
    own_sums = tl.zeros([4], real)
    if any_pixels:
        best, highest, total = _scan_classes(sources, classes, ROWS, COLUMNS, LANES)
        label, counted = _load_labels(target + position, inside, classes, ignore_index)
        spread = tl.log(total)
        gap = highest - interpolate(sources, label, counted)
        loss = tl.where(gap < 0, 0.0, gap) + spread
        kept = counted & ~(loss <= dropped_up_to)  # NaN is kept, so that it shows.
        needed = kept if pixel_losses is None else counted
        tl.store(normalizers + position, tl.where(needed, highest + spread, float("inf")), inside)
        if pixel_losses is not None:
            tl.store(pixel_losses + position, tl.where(kept, loss, -1.0), inside)

        pixel_weight = kept.to(real) if weight is None else tl.load(weight + label, kept, 0.0)
        own_sums = tl.where(slot == 0, tl.sum(tl.where(kept, loss * pixel_weight, 0.0)), tl.sum(pixel_weight))
        own_sums = tl.where(slot == 2, tl.sum((counted & (best == label)).to(real)), own_sums)
        own_sums = tl.where(slot == 3, tl.sum(counted.to(real)), own_sums)
    tl.store(sums + tl.program_id(0).to(tl.int64) * 4 + slot, own_sums)


@Kernel
def finish_means(
    sums: tl.tensor, loss: tl.tensor, accuracy: tl.tensor, total_weight: tl.tensor, programs: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the tiles' loss, weight, hits and labels in a fixed order."""
    slot = tl.arange(0, 4)
    running = tl.zeros([BLOCK, 4], tl.float64)
    first = tl.zeros([], tl.int64)
    while first < programs:
        program = first + tl.arange(0, BLOCK)[:, None]
        running += tl.load(sums + program * 4 + slot[None, :], program < programs, 0.0).to(tl.float64)
        first += BLOCK
    totals = tl.sum(running, 0)
    weight = tl.sum(tl.where(slot == 1, totals, 0.0))
    labelled = tl.sum(tl.where(slot == 3, totals, 0.0))
    mean = tl.sum(tl.where(slot == 0, totals, 0.0)) / tl.where(weight == 0, 1.0, weight)
    tl.store(loss, tl.where(weight == 0, 0.0, mean))
    tl.store(accuracy, tl.sum(tl.where(slot == 2, totals, 0.0)) / tl.where(labelled == 0, 1.0, labelled))
    tl.store(total_weight, weight)


@Kernel
def argmax(
    logits: tl.tensor, labels: tl.tensor, classes: tl.int64,
    h: tl.int64, height: tl.int64, y_step: tl.int64, y_offset: tl.int64, y_unit: tl.int64,
    w: tl.int64, width: tl.int64, x_step: tl.int64, x_offset: tl.int64, x_unit: tl.int64, bands: tl.int64,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = (h, height, y_step, y_offset, y_unit), (w, width, x_step, x_offset, x_unit)
    any_pixels, position, inside, sources = locate_tile(
        logits, classes, rows, columns, bands, CHANNELS_LAST, ROWS, COLUMNS
    )
    if any_pixels:
        best, _highest, _total = _scan_classes(sources, classes, ROWS, COLUMNS, LANES)
        tl.store(labels + position, best, inside)


@Kernel
def confusion_matrix(
    logits: tl.tensor, target: tl.tensor, matrix: tl.tensor, ignore_index: tl.int64, classes: tl.int64,
    h: tl.int64, height: tl.int64, y_step: tl.int64, y_offset: tl.int64, y_unit: tl.int64,
    w: tl.int64, width: tl.int64, x_step: tl.int64, x_offset: tl.int64, x_unit: tl.int64, bands: tl.int64,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = (h, height, y_step, y_offset, y_unit), (w, width, x_step, x_offset, x_unit)
    any_pixels, position, inside, sources = locate_tile(
        logits, classes, rows, columns, bands, CHANNELS_LAST, ROWS, COLUMNS
    )
    if any_pixels:
        best, _highest, _total = _scan_classes(sources, classes, ROWS, COLUMNS, LANES)
        label, counted = _load_labels(target + position, inside, classes, ignore_index)
        entry = tl.where(counted, label.to(tl.int64) * classes + best, -1)
        # Neighbouring pixels mostly agree, and atomics on one address queue up, so count them together.
        for _round in tl.static_range(2):
            shared = tl.max(entry)
            tl.atomic_add(matrix + shared, tl.sum((entry == shared).to(tl.int64)), shared >= 0, sem="relaxed")
            entry = tl.where(entry == shared, -1, entry)
        tl.atomic_add(matrix + entry, 1, entry >= 0, sem="relaxed")
