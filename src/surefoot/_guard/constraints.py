"""What a rule asks of a call. Each demand is that the values of one tensor lie in a range."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Kind(Enum):
    """What the values mean, which decides the words of the report."""

    LABEL = auto()
    CLASS = auto()
    LETTER = auto()
    TOKEN = auto()
    INDEX = auto()
    FLAT_INDEX = auto()
    POOLED_INDEX = auto()
    PIVOT = auto()
    BIN = auto()
    PREDICTION = auto()
    SOFT_LABEL = auto()
    PROBABILITY = auto()
    WEIGHT = auto()
    LARGEST_WEIGHT = auto()
    RATE = auto()
    DEVIATION = auto()
    SELECTED = auto()
    LENGTH = auto()
    TOTAL = auto()
    OFFSET = auto()
    FIRST_OFFSET = auto()
    OFFSET_STEP = auto()
    ASSERTION = auto()


LARGEST = 2**63 - 1


class Limit(NamedTuple):
    """The values that are allowed. It holds no tensor, so that a deferred check may keep it.

    Attributes:
        name: What the user calls the argument.
        low: With `high`, the ends of the range, which are both allowed. Never negative for floats.
        ignored: One more integer that is allowed.
        about: The dimension that is indexed, or an assertion's message.
        shapes: Where torch has reshaped the argument, its shape now and as the user passed it.
    """

    kind: Kind
    name: str
    low: float
    high: float
    ignored: int | None = None
    about: int | str | None = None
    shapes: tuple[torch.Size, torch.Size] | None = None

    def outside(self, values: Tensor) -> Tensor:
        values = values.double() if values.is_floating_point() else values.long()
        bad = ~((values >= self.low) & (values <= self.high))
        return bad if self.ignored is None else bad & (values != self.ignored)

    def harmless(self, dtype: torch.dtype) -> int:
        """What a bad value becomes in a deferred check."""
        if self.ignored is not None and torch.iinfo(dtype).min <= self.ignored <= torch.iinfo(dtype).max:
            return self.ignored
        return 0 if self.low <= 0 else 1


class Constraint(NamedTuple):
    """A limit, and the values of one call that must keep to it.

    Attributes:
        argument: The argument that a deferred check replaces, by its name in the operator's schema.
        values: That argument, or something worked out from it, such as its sum.
        repair: Where `values` cannot take the argument's place, makes a harmless argument. It is given
            `values` with the bad ones replaced, and must not change a legal argument's meaning.
    """

    argument: str
    values: Tensor
    limit: Limit
    repair: Callable[[Tensor], object] | None = None


class Evidence(NamedTuple):
    """The first value outside a limit, and what is known of the others.

    Attributes:
        bad: How many of the `total` values are outside.
        extremes: The least and greatest of the bad values, and the least of all. A deferred check has them
            only if the tensor is still as it was.
    """

    value: float
    position: tuple[int, ...]
    bad: int
    total: int
    extremes: tuple[float, float, float] | None = None


def distinct(values: Tensor) -> Tensor:
    """An expanded tensor without its repeats."""
    strides = values.stride()
    if 0 not in strides:
        return values
    return values[tuple(slice(None if stride else 1) for stride in strides)]


def first_broken(constraints: Sequence[Constraint]) -> tuple[Constraint, Evidence] | None:
    """Check now. It waits for a GPU once, unless there is a fault to describe."""
    ends = [end for constraint in constraints for end in _ends(constraint)]
    if len(ends) > 1 and all(end.is_cuda and end.device == ends[0].device for end in ends):
        numbers = torch.stack(ends).tolist()
    else:
        numbers = [end.item() for end in ends]
    for constraint, least, most in zip(constraints, numbers[::2], numbers[1::2], strict=True):
        inside = constraint.limit.low <= least and most <= constraint.limit.high  # False for NaN.
        if not inside and (evidence := _examine(constraint)):
            return constraint, evidence
    return None


def _ends(constraint: Constraint) -> tuple[Tensor, Tensor]:
    values, limit = distinct(constraint.values), constraint.limit
    if limit.ignored is not None:
        values = values.long()
        values = values.masked_fill(values == limit.ignored, limit.low)
    return torch.aminmax(values)


def _examine(constraint: Constraint) -> Evidence | None:
    values = distinct(constraint.values)
    flat = values.reshape(-1)
    bad = constraint.limit.outside(flat)
    culprits = flat[bad]
    if not culprits.numel():
        return None
    first = int(bad.byte().argmax())
    evidence = locate(culprits[0].item(), first, len(culprits), values.shape, constraint.values.shape)
    return evidence._replace(extremes=(culprits.min().item(), culprits.max().item(), flat.min().item()))


def locate(value: float, first: int, bad: int, checked: torch.Size, whole: torch.Size) -> Evidence:
    """From a flat position and a count among the `distinct` values, to those in the whole tensor."""
    repeats = whole.numel() // checked.numel()
    position = tuple(map(int, np.unravel_index(first, checked)))
    return Evidence(value, position, bad * repeats, whole.numel())
