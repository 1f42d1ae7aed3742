"""The gradient of the fused losses in Triton: from `terms.Factors`, or else that of plain cross-entropy.

The forward pass left each pixel's log-sum-exp, so classes are independent here. A thread walks down one
column of cells with a few classes, sums each cell's errors toward its four corners, carries the lower two
into the next cell and hands the right one to its neighbour. So every gradient is written once, in its final
dtype, with no atomics and no scratch memory, and is the same on every run.
"""

import triton.language as tl

from surefoot._runtime.launch import Kernel
from surefoot.ops._resize.axis_gpu import cell_start, lerp, neighbours, share_after
from surefoot.ops._segmentation.gpu_logits import fast_exp, load_classes, strides


@Kernel
def loss_gradient(
    logits: tl.tensor, target: tl.tensor, weight: tl.tensor, normalizers: tl.tensor, divisor: tl.tensor,
    by_probability: tl.tensor, by_label: tl.tensor, by_weight: tl.tensor, by_class: tl.tensor,
    gradient: tl.tensor, images: tl.int64, classes: tl.int64,
    h: tl.int64, height: tl.int64, y_step: tl.int64, y_offset: tl.int64, y_unit: tl.int64,
    w: tl.int64, width: tl.int64, x_step: tl.int64, x_offset: tl.int64, x_unit: tl.int64,
    widest_cell: tl.int32, band_rows: tl.int64, strips: tl.int64,
    CHANNELS_LAST: tl.constexpr, CLASSES: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = normalizers.dtype.element_ty
    rows, columns = (h, height, y_step, y_offset, y_unit), (w, width, x_step, x_offset, x_unit)
    program = tl.program_id(0).to(tl.int64)
    class_groups = (classes + CLASSES * LANES - 1) // (CLASSES * LANES)
    thread, own = tl.arange(0, THREADS)[:, None], tl.arange(0, CLASSES)[None, :]
    first_class = (program % class_groups).to(tl.int32) * (CLASSES * LANES) + thread % LANES

    # All images' cells stand in one line. Strips overlap by one, which only feeds its right neighbour.
    slot = thread // LANES
    place = program // class_groups % strips * (THREADS // LANES - 1) + slot
    image = place // (w + 1)
    x_cell = place - image * (w + 1) - 1
    own_count = tl.where(image < images, (classes.to(tl.int32) - first_class + LANES - 1) // LANES, 0)
    writable = (own < own_count) & (slot > 0) & (x_cell >= 0)
    thread_before = tl.broadcast_to(tl.maximum(thread - LANES, 0), [THREADS, CLASSES])

    x_start = cell_start(x_cell, columns)
    cell_width = tl.where(image < images, cell_start(x_cell + 1, columns) - x_start, 0).to(tl.int32)
    first_across = share_after(x_start, x_cell, columns, real)
    across_step = tl.where((x_cell < 0) | (x_cell == w - 1), 0.0, x_step.to(real) / x_unit.to(real))
    class_stride, pixel_stride = strides(classes, h, w, CHANNELS_LAST)
    left, right = neighbours(x_cell, columns)
    origin = image * classes * h * w + first_class.to(tl.int64) * class_stride
    left_column, right_column = origin + left * pixel_stride, origin + right * pixel_stride
    row_stride, own_stride = w * pixel_stride, LANES * class_stride

    scale, own_slopes, own_weights = 1.0, 0.0, 1.0
    if divisor is not None:
        denominator = tl.load(divisor)
        scale = tl.where(denominator == 0, 0.0, 1 / tl.where(denominator == 0, 1.0, denominator))
    if by_class is not None:
        own_slopes = load_classes(by_class + first_class, LANES, own_count, CLASSES)
    if by_weight is not None and weight is not None:
        own_weights = load_classes(weight + first_class, LANES, own_count, CLASSES)

    first_row = program // class_groups // strips * band_rows
    stop_row = tl.minimum(first_row + band_rows, h)
    y_cell = first_row - 1
    y = cell_start(y_cell, rows)
    top_left = load_classes(
        logits + left_column + tl.maximum(y_cell, 0) * row_stride, own_stride, own_count, CLASSES
    )
    top_right = load_classes(
        logits + right_column + tl.maximum(y_cell, 0) * row_stride, own_stride, own_count, CLASSES
    )
    to_top_left = tl.zeros([THREADS, CLASSES], real)
    to_top_right = tl.zeros([THREADS, CLASSES], real)
    while y_cell < stop_row:
        bottom_row = tl.minimum(y_cell + 1, h - 1)
        bottom_left = load_classes(
            logits + left_column + bottom_row * row_stride, own_stride, own_count, CLASSES
        )
        bottom_right = load_classes(
            logits + right_column + bottom_row * row_stride, own_stride, own_count, CLASSES
        )
        to_bottom_left = tl.zeros([THREADS, CLASSES], real)
        to_bottom_right = tl.zeros([THREADS, CLASSES], real)
        y_stop = cell_start(y_cell + 1, rows)
        while y < y_stop:
            down = share_after(y, y_cell, rows, real)
            at_left = lerp(top_left, bottom_left, down)
            slope = lerp(top_right, bottom_right, down) - at_left
            to_both = tl.zeros([THREADS, CLASSES], real)
            to_right = tl.zeros([THREADS, CLASSES], real)
            line = (image * height + y) * width + x_start
            done = 0
            while done < widest_cell:
                next_normalizers, next_labels = normalizers + (line + done), target + (line + done)
                for ahead in tl.static_range(UNROLL):
                    inside = done + ahead < cell_width
                    normalizer = tl.load(next_normalizers + ahead, inside, float("inf"))
                    label = tl.load(next_labels + ahead, inside, 0).to(tl.int32)
                    if by_label is None:  # Otherwise that is 0 where the label does not count.
                        label = tl.where(normalizer == float("inf"), -1, label)
                    across = first_across + (done + ahead) * across_step
                    across = tl.where(inside, across, 0.0)
                    probability = fast_exp(at_left + across * slope - normalizer)
                    is_label = label - first_class == own * LANES
                    if by_label is None:
                        error = tl.where(is_label, probability - 1, probability)
                        if weight is not None:
                            error *= tl.load(weight + label, (label >= 0) & (label < classes), 0.0)
                    else:
                        factor = tl.load(by_probability + (line + done) + ahead, inside, 0.0) + own_slopes
                        pull = tl.load(by_label + (line + done) + ahead, inside, 0.0)
                        error = probability * factor - tl.where(is_label, pull, 0.0)
                        if by_weight is not None:
                            error -= tl.load(by_weight + (line + done) + ahead, inside, 0.0) * own_weights
                    to_both += error
                    to_right += across * error
                done += UNROLL
            to_top_left += (1 - down) * (to_both - to_right)
            to_top_right += (1 - down) * to_right
            to_bottom_left += down * (to_both - to_right)
            to_bottom_right += down * to_right
            y += 1
        if y_cell >= first_row:
            summed = to_top_left + tl.gather(to_top_right, thread_before, 0)
            tl.store(
                gradient + left_column + y_cell * row_stride + own.to(tl.int64) * own_stride,
                summed * scale,
                writable,
            )
        top_left, top_right = bottom_left, bottom_right
        to_top_left, to_top_right = to_bottom_left, to_bottom_right
        y_cell += 1


@Kernel
def scale_gradient(
    gradient: tl.tensor, factor: tl.tensor, result: tl.tensor, count: tl.int64, BLOCK: tl.constexpr
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    position, number = first + tl.arange(0, BLOCK), tl.load(factor)
    if first + BLOCK <= count:  # With no mask, accesses are 16 bytes wide.
        tl.store(result + position, tl.load(gradient + position).to(number.dtype) * number)
    else:
        values = tl.load(gradient + position, position < count).to(number.dtype)
        tl.store(result + position, values * number, position < count)
