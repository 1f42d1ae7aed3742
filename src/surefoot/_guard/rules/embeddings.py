"""Embedding tables and bags."""

from torch.nn import functional

from surefoot._guard.constraints import Kind, Limit
from surefoot._guard.rules.rule import INDICES, Arguments, Constraints, as_passed, holds, within
from surefoot._guard.rules.segments import offsets
from surefoot._runtime.internals import base_of


def tokens(call: Arguments) -> Constraints:
    if (rows := _rows(call)) is not None:
        yield from within(call, "indices", Limit(Kind.TOKEN, "input", 0, rows - 1), INDICES)


def renormed_tokens(call: Arguments) -> Constraints:
    """A negative id fails the lookup that follows, and torch 2.11's GPU kernel does not wrap it."""
    if call.self.dim() == 2:
        rows, shapes = len(call.self), as_passed("input", call.indices)
        limit = Limit(Kind.TOKEN, "input", 0, rows - 1, shapes=shapes)
        yield from within(call, "indices", limit, INDICES)


def look_up_renormed(call: Arguments, op: str) -> None:
    getattr(functional, op)(call.indices.reshape(1, -1), call.self)


def bags(call: Arguments) -> Constraints:
    ids, rows = call.indices, _rows(call)
    if rows is None or ids.dim() != 1 or not holds(call.offsets, INDICES):
        return
    shapes = as_passed("input", ids)
    whole = base_of(ids)  # F.embedding_bag flattens a batch of equal bags, and drops its name for it.
    if (
        whole is not None
        and whole.dim() == 2
        and whole.numel() == len(ids)
        and len(whole) == len(call.offsets)
    ):
        shapes = (ids.shape, whole.shape)
    yield from within(call, "indices", Limit(Kind.TOKEN, "input", 0, rows - 1, shapes=shapes), INDICES)
    yield from offsets(call, "offsets", len(ids), from_zero=True)


def bags_are_safe(call: Arguments) -> bool:
    """torch checks the ids, and the first and last offset, but not those between."""
    starts = call.offsets
    return bool(starts[0] != 0 or starts[-1] > len(call.indices) or (starts[1:] >= starts[:-1]).all())


def _rows(call: Arguments) -> int | None:
    if hasattr(call, "num_weights"):
        return call.num_weights
    return len(call.weight) if call.weight.dim() == 2 else None
