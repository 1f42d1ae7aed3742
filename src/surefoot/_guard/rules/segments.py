"""Offsets and lengths that cut a tensor into parts, and the indices of sparse tensors."""

from functools import partial

import torch
from torch import Tensor

from surefoot._guard.constraints import LARGEST, Constraint, Kind, Limit
from surefoot._guard.rules.rule import INDICES, Arguments, Constraints, holds, size_along, within

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices", 1, False),
    torch.sparse_csc: ("ccol_indices", "row_indices", 0, False),
    torch.sparse_bsr: ("crow_indices", "col_indices", 1, True),
    torch.sparse_bsc: ("ccol_indices", "row_indices", 0, True),
}


def offsets(
    call: Arguments, argument: str, size: int, *, from_zero: bool = False, name: str = ""
) -> Constraints:
    """Places among `size` elements that never decrease along the last dimension."""
    name = name or argument
    if not holds(getattr(call, argument), INDICES) or getattr(call, argument).dim() == 0:
        return
    yield from within(call, argument, Limit(Kind.OFFSET, name, 0, size), INDICES)
    if from_zero:
        starts = getattr(call, argument)
        limit = Limit(Kind.FIRST_OFFSET, name, 0, 0)
        yield Constraint(
            argument, starts[..., :1], limit, lambda zero: torch.cat([zero, starts[..., 1:]], -1)
        )
    places = getattr(call, argument)
    steps = places.diff(prepend=places[..., :1])
    limit = Limit(Kind.OFFSET_STEP, name, 0, LARGEST)
    yield Constraint(argument, steps, limit, lambda _: places.cummax(-1).values)


def _lengths(call: Arguments, argument: str, total: Limit | None) -> Constraints:
    if not holds(getattr(call, argument), INDICES) or getattr(call, argument).dim() == 0:
        return
    yield from within(call, argument, Limit(Kind.LENGTH, argument, 0, LARGEST), INDICES)
    if total is not None:
        lengths = getattr(call, argument)
        yield Constraint(argument, lengths.sum(-1), total, partial(_cut_to, lengths, total))


def _cut_to(lengths: Tensor, total: Limit, _: Tensor) -> Tensor:
    ends = lengths.cumsum(-1).clamp_(max=total.high)
    ends[..., -1].clamp_(min=total.low)
    return ends.diff(prepend=torch.zeros_like(ends[..., :1])).to(lengths.dtype)


def repeats(call: Arguments) -> Constraints:
    size = call.output_size
    total = None if size is None else Limit(Kind.TOTAL, "repeats", size, size, about="output_size")
    yield from _lengths(call, "repeats", total)


def repeats_are_safe(call: Arguments) -> bool:
    """Given `output_size`, torch writes what comes before a negative count."""
    return call.output_size is None or bool((call.repeats >= 0).all())


def segments_are_safe(call: Arguments) -> bool:
    return call.offsets is None and not call.unsafe


def segments(call: Arguments) -> Constraints:
    if not (along := size_along(call.data, call.axis)):
        return
    dim, size = along
    if call.offsets is not None:
        yield from offsets(call, "offsets", size)
    else:
        least = 0 if getattr(call, "unsafe", True) else size
        total = Limit(Kind.TOTAL, "lengths", least, size, about=f"the size of dimension {dim}")
        yield from _lengths(call, "lengths", total)


def groups(call: Arguments) -> Constraints:
    """The offsets cut the rows of a 2D left operand, the columns of a 2D right one, or what both share."""
    left, right = call.self, call.mat2
    sizes = {(2, 3): left.shape[:1], (3, 2): right.shape[1:], (2, 2): left.shape[1:]}
    for size in sizes.get((left.dim(), right.dim()), ()):
        yield from offsets(call, "offs", size)


def coordinates(call: Arguments) -> Constraints:
    if holds(call.indices, INDICES) and call.indices.dim() == 2:
        for dim, (row, size) in enumerate(zip(call.indices, call.size, strict=False)):
            yield Constraint("indices", row, Limit(Kind.INDEX, f"indices[{dim}]", 0, size - 1, about=dim))


def compressed(call: Arguments) -> Constraints:
    """CSR, CSC, and their forms that hold blocks."""
    indices = call.plain_indices
    if call.layout not in _COMPRESSED or indices.dim() == 0:
        return
    pointers, plain, axis, has_blocks = _COMPRESSED[call.layout]
    dim = indices.dim() - 1 + axis  # The dimensions of a batch come first.
    block = call.values.shape[dim + 1 : dim + 2].numel() if has_blocks else 1
    if dim < len(call.size) and block:
        yield from offsets(call, "compressed_indices", indices.shape[-1], from_zero=True, name=pointers)
        limit = Limit(Kind.INDEX, plain, 0, call.size[dim] // block - 1, about=dim)
        yield from within(call, "plain_indices", limit, INDICES)
