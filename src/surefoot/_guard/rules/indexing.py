"""Indexing, gathering and scattering. Some forms count a negative index from the end, and some do not."""

import math
from functools import partial

import torch
from torch import Tensor

from surefoot._guard.constraints import LARGEST, Constraint, Kind, Limit
from surefoot._guard.rules.rule import (
    INDICES,
    INTEGERS,
    Arguments,
    Constraints,
    as_passed,
    holds,
    size_along,
    within,
)

_MASKS = (torch.bool, torch.uint8)


def along_dim(call: Arguments, *, wraps: bool = False, argument: str = "index") -> Constraints:
    if along := size_along(call.self, call.dim):
        dim, size = along
        limit = Limit(Kind.INDEX, argument, -size if wraps else 0, size - 1, about=dim)
        yield from within(call, argument, limit, INDICES)


def slices(call: Arguments, *, wraps: bool = False) -> Constraints:
    """No index is read where the slices are empty."""
    if (along := size_along(call.self, call.dim)) and (call.self.numel() or along[1] == 0):
        yield from along_dim(call, wraps=wraps)


def taken_along_dim(call: Arguments) -> Constraints:
    if call.dim is None:
        limit = Limit(Kind.FLAT_INDEX, "indices", 0, call.self.numel() - 1)
        yield from within(call, "indices", limit, INDICES)
    elif call.self.numel():
        yield from along_dim(call, wraps=True, argument="indices")


def flat(call: Arguments) -> Constraints:
    size = call.self.numel()
    yield from within(call, "index", Limit(Kind.FLAT_INDEX, "index", -size, size - 1), INDICES)


def advanced(call: Arguments) -> Constraints:
    """`x[i, j]`. A mask spans as many dimensions as it has, and no index is read if the result is empty."""
    shape, dim = call.self.shape, 0
    masks, places = [], []
    for item, index in enumerate(call.indices):
        if index is not None and index.dtype in _MASKS:
            masks.append(index)
            dim += index.dim()
            continue
        if index is not None:
            if not holds(index, INDICES):
                return
            places.append((item, dim))
        dim += 1
    if dim > len(shape):
        return
    if not call.self.numel():
        places = [(item, dim) for item, dim in places if shape[dim] == 0 and not masks]
    for item, dim in places:
        index = call.indices[item]
        if index.shape[-1:] in ((), (1,)):  # Broadcasting with a mask that selects nothing empties it.
            for mask in masks:
                index = index * mask.any().bool().to(index.device)
        name = f"indices[{item}]" if len(call.indices) > 1 else "index"
        limit = Limit(Kind.INDEX, name, -shape[dim], shape[dim] - 1, about=dim)
        yield Constraint("indices", index, limit, partial(_with_item, call.indices, item))


def _with_item(indices: list[Tensor | None], item: int, index: Tensor) -> list[Tensor | None]:
    return [*indices[:item], index, *indices[item + 1 :]]


def enough_source(call: Arguments) -> Constraints:
    source, wanted = call.source, call.self.numel()

    def padded(_: Tensor) -> Tensor:
        return torch.cat([source.reshape(-1), source.new_zeros(wanted - source.numel())])

    if source.numel() < wanted and (selected := _selected(call.mask, call.self.shape)) is not None:
        yield Constraint("source", selected, Limit(Kind.SELECTED, "mask", 0, source.numel()), padded)


def enough_source_gradient(call: Arguments) -> Constraints:
    if (selected := _selected(call.mask, call.grad_output.shape)) is not None:
        yield Constraint("mask", selected, Limit(Kind.SELECTED, "mask", 0, math.prod(call.sizes)))


def _selected(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """How many elements a mask selects once it is broadcast."""
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if not holds(mask, _MASKS) or mask.dim() > len(shape) or any(own not in (1, size) for own, size in sizes):
        return None
    return mask.expand(shape).count_nonzero()


def unpooled(call: Arguments) -> Constraints:
    shapes = as_passed("indices", call.indices)
    limit = Limit(Kind.POOLED_INDEX, "indices", 0, math.prod(call.output_size) - 1, shapes=shapes)
    yield from within(call, "indices", limit, INDICES)


def bins(call: Arguments) -> Constraints:
    yield from within(call, "self", Limit(Kind.BIN, "input", 0, LARGEST), INTEGERS)


def sorter(call: Arguments) -> Constraints:
    if along := size_along(call.sorted_sequence, -1):
        yield from within(
            call, "sorter", Limit(Kind.INDEX, "sorter", 0, along[1] - 1, about=along[0]), INDICES
        )


def pivots(call: Arguments) -> Constraints:
    if call.unpack_pivots and call.LU_data.dim() >= 2:
        yield from within(
            call, "LU_pivots", Limit(Kind.PIVOT, "LU_pivots", 1, call.LU_data.shape[-2]), INDICES
        )


def assertion(call: Arguments) -> Constraints:
    if call.self.numel() == 1:
        limit = Limit(Kind.ASSERTION, "tensor", 1, 1, about=getattr(call, "assert_msg", None))
        yield Constraint("self", (call.self != 0).long().reshape(()), limit)
