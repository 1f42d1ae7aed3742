"""What the segment kernels share: finding a row's segment, and folding rows by each kind of reduction."""

import triton
import triton.language as tl


@triton.jit
def place(strips: tl.tensor, CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's block, and its channels as a row."""
    program = tl.program_id(0).to(tl.int64)
    return program // strips, (program % strips * CHANNELS + tl.arange(0, CHANNELS))[None, :]


@triton.jit
def segment_of(indptr: tl.tensor, row: tl.tensor, segments: tl.tensor) -> tl.tensor:
    """The last segment that starts at or before `row`. It exists, whatever `indptr` holds."""
    low, left = row * 0, segments
    while left > 1:
        half = left // 2
        low = tl.where(tl.load(indptr + low + half) <= row, low + half, low)
        left -= half
    return low


@triton.jit
def identity(zeros: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "min":
        zeros += float("inf")
    if KIND == "max":
        zeros -= float("inf")
    return zeros


@triton.jit
def combine(total: tl.tensor, terms: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "min":
        total = tl.where((terms < total) | (terms != terms), terms, total)
    elif KIND == "max":
        total = tl.where((terms > total) | (terms != terms), terms, total)
    else:
        total += terms
    return total


@triton.jit
def load_terms(
    sources: tl.tensor, wanted: tl.tensor, anchor: tl.tensor, real: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    terms = tl.load(sources, wanted, 0.0).to(real)
    if KIND == "ties":
        terms = (terms == anchor).to(real)
    if KIND == "exp":
        terms = tl.exp(terms - anchor)
    return tl.where(wanted, terms, identity(tl.zeros(terms.shape, real), KIND))


@triton.jit
def fold_rows(
    values: tl.tensor, start: tl.tensor, stop: tl.tensor, channel: tl.tensor, channels: tl.tensor,
    anchor: tl.tensor, real: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The reduction of rows `start` to `stop`, as one row."""
    total = identity(tl.zeros([ROWS, channel.shape[1]], real), KIND)
    while start < stop:
        row = (start + tl.arange(0, ROWS))[:, None]
        wanted = (row < stop) & (channel < channels)
        total = combine(
            total, load_terms(values + row * channels + channel, wanted, anchor, real, KIND), KIND
        )
        start += ROWS
    if KIND == "min" or KIND == "max":
        extreme = tl.min(total, 0) if KIND == "min" else tl.max(total, 0)
        folded = extreme + tl.sum(tl.where(total != total, total, 0), 0)  # Triton's extremes skip NaN.
    else:
        folded = tl.sum(total, 0)
    return folded[None, :]
