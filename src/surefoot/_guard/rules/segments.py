"""Offsets and lengths that cut a tensor into parts, and the indices of sparse tensors."""

from functools import partial

import torch
from torch import Tensor

from surefoot._guard.constraints import LARGEST, Constraint, Kind, Limit
from surefoot._guard.rules.rule import INDICES, Arguments, Constraints, holds, size_along, within


def offsets(call: Arguments, argument: str, size: int, *, from_zero: bool = False) -> Constraints:
    """Places among `size` elements that never decrease along the last dimension."""
    if not holds(getattr(call, argument), INDICES) or getattr(call, argument).dim() == 0:
        return
    yield from within(call, argument, Limit(Kind.OFFSET, argument, 0, size), INDICES)
    if from_zero:
        starts = getattr(call, argument)
        limit = Limit(Kind.FIRST_OFFSET, argument, 0, 0)
        yield Constraint(
            argument, starts[..., :1], limit, lambda zero: torch.cat([zero, starts[..., 1:]], -1)
        )
    places = getattr(call, argument)
    steps = places.diff(prepend=places[..., :1])
    limit = Limit(Kind.OFFSET_STEP, argument, 0, LARGEST)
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


def compressed(call: Arguments, *, pointers: str, plain: str, plain_dim: int) -> Constraints:
    """CSR and CSC. `plain_dim` counts from the first dimension after those of the batch."""
    indices = getattr(call, plain)
    dim = indices.dim() - 1 + plain_dim
    if indices.dim() and dim < len(call.size):
        yield from offsets(call, pointers, indices.shape[-1], from_zero=True)
        yield from within(call, plain, Limit(Kind.INDEX, plain, 0, call.size[dim] - 1, about=dim), INDICES)
