"""The segmentation operators in Numba. Rows are resized across once, then blended down in vector loops."""

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.faults import record_fault
from surefoot._runtime.layout import arithmetic_dtype
from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot._runtime.vector_math import exp_of_nonpositive
from surefoot.ops._resize.axis import Axis
from surefoot.ops._segmentation.labels import LOWEST_LOGIT
from surefoot.ops._segmentation.terms import LEAST_DOUBT, Factors, Terms

Neighbours = tuple[np.ndarray, np.ndarray, np.ndarray]


def find_bad_labels(target: Tensor, classes: int, ignore_index: int, record: Tensor) -> None:
    raw = target.numpy()
    record_fault(record, (raw != ignore_index) & ((raw < 0) | (raw >= classes)), raw)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    align_corners: bool,
    dropped_up_to: float,
    loss: Tensor,
    accuracy: Tensor,
    total_weight: Tensor,
    normalizers: Tensor,
    pixel_losses: Tensor | None,
) -> None:
    labels = _counted_labels(target, logits.shape[1], ignore_index)
    losses = (torch.empty_like(normalizers) if pixel_losses is None else pixel_losses).numpy()
    best = np.empty_like(labels)
    _over_rows(logits, align_corners, best, labels, normalizers.numpy(), losses)

    labelled = labels >= 0
    dropped = losses <= dropped_up_to  # Unlabelled pixels have a loss of -1.
    if pixel_losses is None:
        np.copyto(normalizers.numpy(), np.inf, where=dropped)
    else:
        np.copyto(losses, -1, where=dropped)
    weights = ~dropped if weight is None else _class_weights(logits, weight)[labels] * ~dropped
    total = float(weights.sum(dtype=np.float64))
    total_weight.fill_(total)
    loss.fill_(float((weights * losses).sum(dtype=np.float64)) / total if total else 0)
    accuracy.fill_(np.count_nonzero(best == labels) / max(int(np.count_nonzero(labelled)), 1))


def class_sums(logits: Tensor, target: Tensor, align_corners: bool, normalizers: Tensor) -> Tensor:
    images, classes = logits.shape[:2]
    sums = np.empty((images, 3, classes))
    parallel_for(
        _sums_of_planes,
        images * classes,
        *_prepare(logits, target.shape, align_corners),
        *(_labels_of(normalizers, target, classes), normalizers.numpy(), sums),
        nanoseconds_each=target[0].numel(),
    )
    return torch.from_numpy(sums.sum(0))


@np.errstate(all="ignore")  # Pixels that do not count compute on infinities.
def pixel_terms(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    align_corners: bool,
    normalizers: Tensor,
    pixel_losses: Tensor,
    divisor: Tensor,
    slopes: Tensor | None,
    terms: Terms,
    factors: Factors,
) -> Tensor:
    (images, height, width), classes = target.shape, logits.shape[1]
    labels, weights = _labels_of(normalizers, target, classes), _class_weights(logits, weight)
    by_class, by_own = np.zeros((2, classes), weights.dtype) if slopes is None else slopes.numpy()
    probability, mean_slope, all_losses = np.zeros((3, *target.shape), weights.dtype)
    parallel_for(
        _sums_of_pixels,
        images * height,
        *_prepare(logits, target.shape, align_corners),
        *(labels, normalizers.numpy(), by_class, weights, probability, mean_slope, all_losses),
        nanoseconds_each=width * classes,
    )
    kept, on_each = ~(pixel_losses.numpy() < 0), terms.label_smoothing / classes
    on_label = weights[labels] * (1 - terms.label_smoothing)
    loss = on_label * pixel_losses.numpy()
    loss = np.where(kept, loss + on_each * all_losses if on_each else loss, 0)
    scale, doubt = 1 / divisor.item() if divisor else 0.0, np.maximum(1 - probability, LEAST_DOUBT)
    focus = scale * terms.focal * doubt**terms.focal_gamma if terms.focal else 0.0
    strength = kept.astype(weights.dtype) * (scale * terms.ce + focus)
    # Minus the slope by the label's log-probability.
    pull = probability * (loss * (terms.focal_gamma * focus) / doubt - by_own[labels])
    factors.probability.numpy()[:] = strength * (on_label + on_each * weights.sum()) + pull - mean_slope
    factors.label.numpy()[:] = strength * on_label + pull
    if factors.smoothing is not None:
        factors.smoothing.numpy()[:] = strength * on_each
    return normalizers.new_tensor((strength * loss).sum(dtype=np.float64))


def gradient(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    align_corners: bool,
    normalizers: Tensor,
    divisor: Tensor | None,
    factors: Factors | None,
    result: Tensor,
) -> None:
    images, classes = logits.shape[:2]
    values, rows, columns = _prepare(logits, target.shape, align_corners)
    labels, weights = _labels_of(normalizers, target, classes), _class_weights(logits, weight)
    arrays = [None if one is None else one.numpy() for one in factors or ()]
    summed = np.zeros_like(values)
    parallel_for(
        _gradient_of_planes,
        images * classes,
        *(values, rows, columns, labels, weights, normalizers.numpy()),
        *(arrays or (weights[labels], None, None, None)),
        summed,
        nanoseconds_each=target[0].numel(),
    )
    scale = 1 if divisor is None else 1 / divisor if divisor != 0 else 0
    result.copy_(torch.from_numpy(summed).mul_(scale))


def scale(gradient: Tensor, factor: Tensor, result: Tensor) -> None:
    torch.mul(gradient, factor, out=result)


def argmax(logits: Tensor, align_corners: bool, labels: Tensor) -> None:
    _over_rows(logits, align_corners, labels.numpy(), None, None, None)


def confusion_matrix(
    logits: Tensor, target: Tensor, ignore_index: int, align_corners: bool, matrix: Tensor
) -> None:
    labels = _counted_labels(target, logits.shape[1], ignore_index)
    best = np.empty(labels.shape, np.int64)
    _over_rows(logits, align_corners, best, None, None, None)
    _count_pairs(labels.ravel(), best.ravel(), matrix.numpy())


def _counted_labels(target: Tensor, classes: int, ignore_index: int) -> np.ndarray:
    """int32 labels, with -1 for those that are ignored or bad."""
    raw = target.numpy()
    return np.where((raw != ignore_index) & (raw >= 0) & (raw < classes), raw.astype(np.int32), -1)


def _labels_of(normalizers: Tensor, target: Tensor, classes: int) -> np.ndarray:
    """int32 labels, with -1 for pixels that do not count."""
    return np.where(normalizers.numpy() == np.inf, -1, target.numpy().astype(np.int32)).clip(-1, classes - 1)


def _class_weights(logits: Tensor, weight: Tensor | None) -> np.ndarray:
    """The weights with a 0 after them, which the label -1 picks."""
    if weight is None:
        weight = torch.ones(logits.shape[1], dtype=arithmetic_dtype(logits))
    return torch.cat([weight.detach(), weight.new_zeros(1)]).numpy()


def _prepare(
    logits: Tensor, shape: tuple[int, ...], align_corners: bool
) -> tuple[np.ndarray, Neighbours, Neighbours]:
    values = logits.detach().to(arithmetic_dtype(logits)).clamp(min=LOWEST_LOGIT).contiguous().numpy()
    rows = Axis.between(logits.shape[2], shape[1], align_corners).neighbours(values.dtype)
    columns = Axis.between(logits.shape[3], shape[2], align_corners).neighbours(values.dtype)
    return values, rows, columns


def _over_rows(logits: Tensor, align_corners: bool, best: np.ndarray, *for_loss: np.ndarray | None) -> None:
    images, height, width = best.shape
    prepared = _prepare(logits, best.shape, align_corners)
    cost = width * logits.shape[1]
    parallel_for(_scan_rows, images * height, *prepared, best, *for_loss, nanoseconds_each=cost)


@cpu_kernel
def _resize_across(
    plane: np.ndarray, top_row: int, bottom_row: int, columns: Neighbours, top: np.ndarray, slope: np.ndarray
) -> None:
    """Widen one source row into `top`, and put its difference from the next into `slope`."""
    left, right, across = columns
    above, below = plane[top_row], plane[bottom_row]
    for x in range(len(across)):
        before, after = np.uint64(left[x]), np.uint64(right[x])
        top[x] = above[before] + across[x] * (above[after] - above[before])
        slope[x] = below[before] + across[x] * (below[after] - below[before]) - top[x]


@cpu_kernel
def _scan_rows(
    start: int,
    stop: int,
    logits: np.ndarray,
    rows: Neighbours,
    columns: Neighbours,
    best: np.ndarray,
    labels: np.ndarray | None,
    normalizers: np.ndarray,
    losses: np.ndarray,
) -> None:
    classes = logits.shape[1]
    _, height, width = best.shape
    top_rows, bottom_rows, downs = rows
    top, slope = np.empty((classes, width), logits.dtype), np.empty((classes, width), logits.dtype)
    highest, total = np.empty(width, logits.dtype), np.empty(width, logits.dtype)
    winner = np.empty(width, np.int32)
    held = (-1, -1, -1)
    for line in range(start, stop):
        image, y = divmod(line, height)
        if held != (image, top_rows[y], bottom_rows[y]):
            held = (image, top_rows[y], bottom_rows[y])
            for c in range(classes):
                _resize_across(logits[image, c], top_rows[y], bottom_rows[y], columns, top[c], slope[c])

        down = downs[y]
        highest[:], winner[:] = -np.inf, 0
        for c in range(classes):
            for x in range(width):
                value = top[c, x] + down * slope[c, x]
                winner[x] = c if value > highest[x] else winner[x]
                highest[x] = value if value > highest[x] else highest[x]
        for x in range(width):
            best[image, y, x] = winner[x]
        if labels is None:
            continue

        total[:] = 0
        for c in range(classes):
            for x in range(width):
                total[x] += exp_of_nonpositive(top[c, x] + down * slope[c, x] - highest[x])
        for x in range(width):
            label = labels[image, y, x]
            normalizers[image, y, x], losses[image, y, x] = np.inf, -1
            if label >= 0:
                spread = np.log(total[x])
                normalizers[image, y, x] = highest[x] + spread
                losses[image, y, x] = highest[x] - (top[label, x] + down * slope[label, x]) + spread


@cpu_kernel
def _sums_of_planes(
    start: int,
    stop: int,
    logits: np.ndarray,
    rows: Neighbours,
    columns: Neighbours,
    labels: np.ndarray,
    normalizers: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Each column has sums of its own until the end, so that the loop is vectorised."""
    _, height, width = labels.shape
    top_rows, bottom_rows, downs = rows
    top, slope = np.empty(width, logits.dtype), np.empty(width, logits.dtype)
    for plane in range(start, stop):
        image, c = divmod(plane, logits.shape[1])
        predicted, overlap, truth = np.zeros(width), np.zeros(width), np.zeros(width)
        for y in range(height):
            if y == 0 or top_rows[y] != top_rows[y - 1] or bottom_rows[y] != bottom_rows[y - 1]:
                _resize_across(logits[image, c], top_rows[y], bottom_rows[y], columns, top, slope)
            down, label, normalizer = downs[y], labels[image, y], normalizers[image, y]
            for x in range(width):
                probability = exp_of_nonpositive(top[x] + down * slope[x] - normalizer[x])
                is_label = np.float32(label[x] == c)
                predicted[x] += probability
                overlap[x] += probability * is_label
                truth[x] += is_label
        sums[image, 0, c], sums[image, 1, c], sums[image, 2, c] = predicted.sum(), overlap.sum(), truth.sum()


@cpu_kernel
def _sums_of_pixels(
    start: int,
    stop: int,
    logits: np.ndarray,
    rows: Neighbours,
    columns: Neighbours,
    labels: np.ndarray,
    normalizers: np.ndarray,
    slopes: np.ndarray,
    weights: np.ndarray,
    of_label: np.ndarray,
    mean_slope: np.ndarray,
    all_losses: np.ndarray,
) -> None:
    """The label's probability, the probabilities times `slopes`, and the classes' losses times `weights`."""
    classes = logits.shape[1]
    _, height, width = labels.shape
    top_rows, bottom_rows, downs = rows
    top, slope = np.empty((classes, width), logits.dtype), np.empty((classes, width), logits.dtype)
    held = (-1, -1, -1)
    for line in range(start, stop):
        image, y = divmod(line, height)
        if held != (image, top_rows[y], bottom_rows[y]):
            held = (image, top_rows[y], bottom_rows[y])
            for c in range(classes):
                _resize_across(logits[image, c], top_rows[y], bottom_rows[y], columns, top[c], slope[c])

        down, normalizer = downs[y], normalizers[image, y]
        mean, losses = mean_slope[image, y], all_losses[image, y]
        for c in range(classes):
            own_slope, own_weight = slopes[c], weights[c]
            for x in range(width):
                log_probability = top[c, x] + down * slope[c, x] - normalizer[x]
                mean[x] += own_slope * exp_of_nonpositive(log_probability)
                losses[x] -= own_weight * log_probability
        for x in range(width):
            label = max(labels[image, y, x], 0)
            of_label[image, y, x] = exp_of_nonpositive(top[label, x] + down * slope[label, x] - normalizer[x])


@cpu_kernel
def _gradient_of_planes(
    start: int,
    stop: int,
    logits: np.ndarray,
    rows: Neighbours,
    columns: Neighbours,
    labels: np.ndarray,
    weights: np.ndarray,
    normalizers: np.ndarray,
    by_probability: np.ndarray,
    by_label: np.ndarray | None,
    by_weight: np.ndarray | None,
    by_class: np.ndarray | None,
    gradient: np.ndarray,
) -> None:
    """Each thread owns whole planes, so the result does not depend on how many there are."""
    _, height, width = labels.shape
    top_rows, bottom_rows, downs = rows
    left, right, across = columns
    top, slope = np.empty(width, logits.dtype), np.empty(width, logits.dtype)
    both, lower = np.empty(width, logits.dtype), np.empty(width, logits.dtype)
    for plane in range(start, stop):
        image, c = divmod(plane, logits.shape[1])
        own_slope, own_weight = np.float32(0) if by_class is None else by_class[c], weights[c]
        y = 0
        while y < height:
            top_row, bottom_row = top_rows[y], bottom_rows[y]
            _resize_across(logits[image, c], top_row, bottom_row, columns, top, slope)
            both[:], lower[:] = 0, 0
            while y < height and top_rows[y] == top_row and bottom_rows[y] == bottom_row:
                down, label, normalizer = downs[y], labels[image, y], normalizers[image, y]
                factor = by_probability[image, y]
                for x in range(width):
                    probability = exp_of_nonpositive(top[x] + down * slope[x] - normalizer[x])
                    is_label = np.float32(label[x] == c)
                    if by_label is None:
                        error = factor[x] * (probability - is_label)
                    else:
                        error = probability * (factor[x] + own_slope) - is_label * by_label[image, y, x]
                    if by_weight is not None:
                        error -= own_weight * by_weight[image, y, x]
                    both[x] += error
                    lower[x] += down * error
                y += 1
            above, below = gradient[image, c, top_row], gradient[image, c, bottom_row]
            for x in range(width):
                before, after, upper = np.uint64(left[x]), np.uint64(right[x]), both[x] - lower[x]
                above[before] += upper - across[x] * upper
                above[after] += across[x] * upper
                below[before] += lower[x] - across[x] * lower[x]
                below[after] += across[x] * lower[x]


@cpu_kernel
def _count_pairs(labels: np.ndarray, best: np.ndarray, matrix: np.ndarray) -> None:
    for pixel in range(len(labels)):
        if labels[pixel] >= 0:
            matrix[labels[pixel], best[pixel]] += 1
