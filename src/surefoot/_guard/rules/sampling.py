"""The parameters of random distributions."""

import math
import sys

import torch

from surefoot._guard.constraints import Constraint, Kind, Limit
from surefoot._guard.rules.rule import FLOATS, Arguments, Constraints, holds, within

_LEAST_POSITIVE = math.ulp(0.0)


def coin_flips(call: Arguments) -> Constraints:
    argument, name = ("p", "p") if hasattr(call, "p") else ("self", "input")
    yield from within(call, argument, Limit(Kind.PROBABILITY, name, 0, 1), FLOATS)


def category_weights(call: Arguments) -> Constraints:
    if not holds(call.self, FLOATS) or call.self.dim() not in (1, 2):
        return
    yield from within(call, "self", Limit(Kind.WEIGHT, "input", 0, sys.float_info.max), FLOATS)
    weights = call.self
    largest = weights.amax(-1)
    limit = Limit(Kind.LARGEST_WEIGHT, "input", _LEAST_POSITIVE, math.inf)
    yield Constraint("self", largest, limit, lambda _: torch.where(largest[..., None] > 0, weights, 1))


def rates(call: Arguments) -> Constraints:
    yield from within(call, "self", Limit(Kind.RATE, "input", 0, math.inf), FLOATS)


def deviations(call: Arguments) -> Constraints:
    yield from within(call, "std", Limit(Kind.DEVIATION, "std", 0, math.inf), FLOATS)
