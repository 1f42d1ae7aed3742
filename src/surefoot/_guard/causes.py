"""The mistake that most often lies behind a bad value. These are guesses, so most are questions."""

import math

from surefoot._guard.constraints import Evidence, Kind, Limit

_VOID_LABELS = (255, -1, -100, 65535)
_INT64_MARGIN = 2**62  # Casting NaN or an infinity gives one of the ends of int64.
_INT32_ENDS = (-(2**31), 2**31 - 1)
_ROUNDING = 1e-3

_FIXED = {
    Kind.POOLED_INDEX: "pass the size of the pooling's input as output_size, with indices from that pooling",
    Kind.PIVOT: "pivots count from 1, as torch.linalg.lu_factor returns them",
    Kind.LARGEST_WEIGHT: "was every choice masked out, or did the weights underflow?",
    Kind.SELECTED: "more placeholders than features, or a mask expanded over another width?",
    Kind.LENGTH: "a difference of offsets that are not sorted, or -1 as padding?",
    Kind.TOTAL: "were the counts and the size taken from different batches?",
    Kind.OFFSET: "offsets of another batch, or of the data before it was filtered?",
    Kind.FIRST_OFFSET: "lengths or their running sum, where the start of each part is wanted?",
    Kind.OFFSET_STEP: "lengths, where their running sum is wanted?",
    Kind.ASSERTION: None,
}


def likely_cause(limit: Limit, evidence: Evidence) -> str | None:
    if limit.kind in _FIXED:
        return _FIXED[limit.kind]
    value = evidence.value
    if isinstance(value, float):
        return _of_float(limit.kind, value)
    if limit.high < 0:
        return "the tensor that it points into is empty"
    if abs(value) >= _INT64_MARGIN or value in _INT32_ENDS:
        return "NaN or infinity cast to an integer, or memory from torch.empty?"
    if limit.kind in (Kind.LABEL, Kind.CLASS):
        return _of_label(limit, evidence)
    if limit.kind is Kind.LETTER:
        if value < 0:
            return "padding that target_lengths counts as part of the target?"
        return "labels shifted by one for the blank, with no output added for it?"
    if value < 0:
        return _of_negative(limit, value)
    if limit.kind is Kind.TOKEN:
        return (
            "tokens added to the vocabulary but not to the table, a sequence longer than the table of "
            "positions, or ids that start at 1?"
        )
    return _of_large_index(limit, evidence)


def _of_label(limit: Limit, evidence: Evidence) -> str:
    value, classes = evidence.value, limit.high + 1
    least, most, _ = evidence.extremes or (value, value, None)
    if value == 255 and classes <= 2:
        return "a mask saved as 0 and 255, or 255 as the void label?"
    if value in _VOID_LABELS and value != classes:
        if limit.ignored is None:
            return f"is {value} the void label? This operator ignores none, so replace it and mask the result"
        return f"is {value} the void label? Then pass ignore_index={value}"
    if least == most == classes:
        if classes == 1:
            return "one output for two classes? Use two, or binary_cross_entropy_with_logits"
        cause = "labels that start at 1, with 0 as unlabelled?"
        return f"{cause} In mmsegmentation that is reduce_zero_label=True" if limit.ignored == 255 else cause
    if value < 0:
        return "padding, or labels shifted down once too often?"
    if value == 254 and limit.ignored == 255:
        return "was 1 subtracted from the void label too?"
    return (
        "a head with too few classes, raw ids in place of training ids, or a mask resized by interpolation?"
    )


def _of_negative(limit: Limit, value: float) -> str:
    if value == -100:
        return "-100 marks labels that a loss ignores, so replace it first and mask the result"
    if value == -1 and limit.low == 0:
        return "-1 from a lookup that found nothing, or from padding? Here it does not count from the end"
    return "int32 arithmetic that overflowed, or a negative coordinate or difference?"


def _of_large_index(limit: Limit, evidence: Evidence) -> str:
    _, most, least_of_all = evidence.extremes or (None, evidence.value, None)
    if most == limit.high + 1:
        if least_of_all == 1:
            return "numbers that start at 1?"
        return "one past the end, as from a coordinate on the upper edge, or numbers that start at 1?"
    if evidence.value == most == 255:
        return "is 255 a void label? Replace it first and mask the result"
    return "indices meant for another tensor or dimension, or for this one before it was filtered?"


def _of_float(kind: Kind, value: float) -> str:
    if math.isnan(value):
        if kind is Kind.WEIGHT:
            return "softmax of a row that is all -inf, or of logits that overflowed?"
        return "0 / 0 or an overflow earlier on, or training that diverged? Tracing finds the first NaN"
    if math.isinf(value):
        return "an overflow, a division by zero, or logarithms in place of the values?"
    if kind is Kind.WEIGHT:
        return "logits or log-probabilities, with no softmax?"
    if kind in (Kind.RATE, Kind.DEVIATION):
        return "a raw output or a logarithm, with no exp or softplus?"
    if -_ROUNDING < value < 1 + _ROUNDING:
        return "rounding, or an epsilon added to it? Clamp it"
    if kind is Kind.PREDICTION:
        return "logits, or probabilities scaled or summed? For logits use binary_cross_entropy_with_logits"
    if kind is Kind.SOFT_LABEL:
        return "a mask saved as 0 and 255, a void label, or classes that are not 0 and 1?"
    return "logits, a percentage, or a schedule that ran past its end?"
