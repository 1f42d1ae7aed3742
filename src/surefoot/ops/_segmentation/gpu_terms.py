"""The Triton passes that Dice, Tversky, focal and label smoothing add, given each pixel's log-sum-exp."""

import triton.language as tl

from surefoot._runtime.launch import Kernel
from surefoot.ops._resize.axis_gpu import cell_of, cell_start, lerp, neighbours, share_after
from surefoot.ops._segmentation import terms
from surefoot.ops._segmentation.gpu_forward import interpolate, locate_tile
from surefoot.ops._segmentation.gpu_logits import fast_exp, load_classes, strides

_LEAST_DOUBT = tl.constexpr(terms.LEAST_DOUBT)


@Kernel
def class_sums(
    logits: tl.tensor, target: tl.tensor, normalizers: tl.tensor, sums: tl.tensor, classes: tl.int64,
    h: tl.int64, height: tl.int64, y_step: tl.int64, y_offset: tl.int64, y_unit: tl.int64,
    w: tl.int64, width: tl.int64, x_step: tl.int64, x_offset: tl.int64, x_unit: tl.int64,
    band_cells: tl.int64,
    CHANNELS_LAST: tl.constexpr, CLASSES: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread walks down one column of pixels with a few classes, and threads meet only at the end."""
    real: tl.constexpr = normalizers.dtype.element_ty
    rows, columns = (h, height, y_step, y_offset, y_unit), (w, width, x_step, x_offset, x_unit)
    program = tl.program_id(0).to(tl.int64)
    class_groups, tiles_across = (classes + CLASSES - 1) // CLASSES, (width + COLUMNS - 1) // COLUMNS
    tile, first_class = program // class_groups, (program % class_groups).to(tl.int32) * CLASSES
    bands = (h + band_cells) // band_cells
    image = tile // tiles_across // bands
    y_cell = tile // tiles_across % bands * band_cells - 1
    stop_cell = tl.minimum(y_cell + band_cells, h)
    x, own = tile % tiles_across * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.arange(0, CLASSES)[None, :]
    x_cell = cell_of(x, columns)
    across = share_after(x, x_cell, columns, real)
    own_count = tl.where(x < width, classes.to(tl.int32) - first_class, 0)

    class_stride, pixel_stride = strides(classes, h, w, CHANNELS_LAST)
    left, right = neighbours(x_cell, columns)
    origin = logits + image * classes * h * w + first_class.to(tl.int64) * class_stride
    left_column, right_column = origin + left * pixel_stride, origin + right * pixel_stride
    row = tl.maximum(y_cell, 0) * w * pixel_stride
    top = lerp(
        load_classes(left_column + row, class_stride, own_count, CLASSES),
        load_classes(right_column + row, class_stride, own_count, CLASSES),
        across,
    )
    predicted = tl.zeros([COLUMNS, CLASSES], real)
    overlap = tl.zeros([COLUMNS, CLASSES], real)
    truth = tl.zeros([COLUMNS, CLASSES], real)
    y = cell_start(y_cell, rows)
    while y_cell < stop_cell:
        row = tl.minimum(y_cell + 1, h - 1) * w * pixel_stride
        bottom = lerp(
            load_classes(left_column + row, class_stride, own_count, CLASSES),
            load_classes(right_column + row, class_stride, own_count, CLASSES),
            across,
        )
        y_stop = cell_start(y_cell + 1, rows)
        first_down = share_after(y, y_cell, rows, real)
        down_step = tl.where((y_cell < 0) | (y_cell == h - 1), 0.0, y_step.to(real) / y_unit.to(real))
        cell_height, done = (y_stop - y).to(tl.int32), 0
        while done < cell_height:
            for ahead in tl.static_range(UNROLL):
                line = (image * height + y + done + ahead) * width
                inside = (own_count > 0) & (done + ahead < cell_height)
                normalizer = tl.load(normalizers + line + x, inside, float("inf"))
                label = tl.load(target + line + x, inside, 0).to(tl.int32)
                is_label = tl.where(normalizer == float("inf"), -1, label - first_class) == own
                down = tl.minimum(first_down + (done + ahead) * down_step, 1.0)
                probability = fast_exp(lerp(top, bottom, down) - normalizer)
                predicted += probability
                hit = tl.where(is_label, 1.0, 0.0)
                overlap += hit * probability
                truth += hit
            done += UNROLL
        y = y_stop
        top = bottom
        y_cell += 1
    c = first_class + tl.arange(0, CLASSES)
    own_sums = sums + tile * 3 * classes + c
    tl.store(own_sums, tl.sum(predicted, 0), c < classes)
    tl.store(own_sums + classes, tl.sum(overlap, 0), c < classes)
    tl.store(own_sums + 2 * classes, tl.sum(truth, 0), c < classes)


@Kernel
def pixel_terms(
    logits: tl.tensor, target: tl.tensor, weight: tl.tensor, normalizers: tl.tensor, pixel_losses: tl.tensor,
    divisor: tl.tensor, slopes: tl.tensor, by_probability: tl.tensor, by_label: tl.tensor,
    by_weight: tl.tensor, sums: tl.tensor,
    ce: tl.float64, focal: tl.float64, label_smoothing: tl.float64, focal_gamma: tl.float64,
    classes: tl.int64,
    h: tl.int64, height: tl.int64, y_step: tl.int64, y_offset: tl.int64, y_unit: tl.int64,
    w: tl.int64, width: tl.int64, x_step: tl.int64, x_offset: tl.int64, x_unit: tl.int64, bands: tl.int64,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile's share of cross-entropy and focal, and each pixel's `terms.Factors`."""
    rows, columns = (h, height, y_step, y_offset, y_unit), (w, width, x_step, x_offset, x_unit)
    any_pixels, position, inside, sources = locate_tile(
        logits, classes, rows, columns, bands, CHANNELS_LAST, ROWS, COLUMNS
    )
    real: tl.constexpr = sums.dtype.element_ty
    own_sum = tl.zeros([], real)
    if any_pixels:
        normalizer = tl.load(normalizers + position, inside, float("inf"))
        mean_slope = tl.zeros([LANES, COLUMNS, ROWS], real)
        all_losses = tl.zeros([LANES, COLUMNS, ROWS], real)
        all_weights = tl.zeros([LANES, 1, 1], real)
        if slopes is not None or by_weight is not None:
            count, first = classes.to(tl.int32), 0
            while first < count:
                c = first + tl.arange(0, LANES)[:, None, None]
                log_probability = interpolate(sources, c, c < count) - normalizer
                if slopes is not None:
                    mean_slope += fast_exp(log_probability) * tl.load(slopes + c, c < count, 0.0)
                if by_weight is not None:
                    own_weight = (
                        (c < count).to(real) if weight is None else tl.load(weight + c, c < count, 0.0)
                    )
                    all_losses -= own_weight * log_probability
                    all_weights += own_weight
                first += LANES

        counted = normalizer != float("inf")
        label = tl.load(target + position, inside, 0).to(tl.int32)
        probability = fast_exp(interpolate(sources, label, counted) - normalizer)
        plain = tl.load(pixel_losses + position, inside, -1.0)
        kept = counted & ~(plain < 0)
        on_label = kept.to(real) if weight is None else tl.load(weight + label, kept, 0.0)
        on_label *= 1 - tl.full([], label_smoothing, real)
        loss, on_all = on_label * plain, on_label
        on_each = tl.full([], label_smoothing, real) / classes.to(real)
        if by_weight is not None:
            loss += on_each * tl.sum(all_losses, 0, keep_dims=True)
            on_all += on_each * tl.sum(all_weights, 0, keep_dims=True)

        denominator = tl.load(divisor)
        scale = tl.where(denominator == 0, 0.0, 1 / tl.where(denominator == 0, 1.0, denominator))
        gamma, doubt = tl.full([], focal_gamma, real), tl.maximum(1 - probability, _LEAST_DOUBT)
        focus = scale * tl.full([], focal, real) * tl.exp2(gamma * tl.log2(doubt))
        strength = tl.where(kept, scale * tl.full([], ce, real) + focus, 0.0)
        loss = tl.where(kept, loss, 0.0)
        own_sum = tl.sum(strength * loss)

        pull = loss * gamma * focus * probability / doubt  # Minus the slope by the label's log-probability.
        of_probability = strength * on_all
        if slopes is not None:
            pull -= probability * tl.load(slopes + classes + label, counted, 0.0)
            of_probability -= tl.sum(mean_slope, 0, keep_dims=True)
        tl.store(by_probability + position, of_probability + pull, inside)
        tl.store(by_label + position, strength * on_label + pull, inside)
        if by_weight is not None:
            tl.store(by_weight + position, strength * on_each, inside)
    tl.store(sums + tl.program_id(0).to(tl.int64), own_sum)
