"""Refusing values that are not finite, in operators that prepare data and so may wait for the GPU."""

import math

from torch import Tensor

from surefoot.errors import InputError


def check_finite(
    op: str, name: str, tensor: Tensor, hint: str | None = None, limit: float = math.inf
) -> None:
    bad = ~(tensor.detach().abs() < limit)
    if bad.any():
        position = tuple(bad.nonzero()[0].tolist())
        value = tensor[position].item()
        allowed = f"between {-limit:g} and {limit:g}" if math.isfinite(value) else "finite"
        problem = f"{name}{list(position)} is {value}, but must be {allowed}"
        raise InputError(
            problem, source=op, argument=name, value=value, position=position, allowed=allowed, hint=hint
        )
