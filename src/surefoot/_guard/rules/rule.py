"""One row of the rule table, and what the families of rules share."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, SimpleNamespace

import torch
from torch import Tensor

from surefoot._guard.constraints import Constraint, Limit
from surefoot._guard.sources import Owner, owner_of

# A call's arguments, by their names in the operator's schema.
Arguments = SimpleNamespace
Constraints = Iterator[Constraint]

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
INDICES = (torch.int64, torch.int32)
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class Rule:
    """The values that some of torch's operators trust.

    Attributes:
        op: The name that users know.
        kernels: ATen operators, with spaces between. Without an overload, a name stands for all of them.
        reads: The arguments whose values matter, with spaces between.
        constraints: Yields what must hold, and nothing for a call whose shapes or types torch will refuse.
            A deferred check replaces the argument of each constraint before it asks for the next.
        callers: Functions of `torch.nn.functional` whose name the report takes, if they led here.
        never_deferred: Torch itself waits for these values, or no copy can stand in for them.
        raises: What torch raises for a bad value, besides `RuntimeError`.
        safe_on_cpu: Whether torch's CPU kernel stays within its memory on this faulty call. If so it is run,
            for the words of its error. Backward kernels never are.
        then: Where that kernel lets the fault through to the next, runs that. It is given the report's name.
    """

    op: str
    kernels: str
    reads: str
    constraints: Callable[[Arguments], Constraints]
    callers: tuple[str, ...] = ()
    never_deferred: bool = False
    raises: tuple[type[Exception], ...] = (IndexError,)
    safe_on_cpu: Callable[[Arguments], bool] = lambda _: True
    then: Callable[[Arguments, str], object] | None = None


def never(_: Arguments) -> bool:
    return False


def within(call: Arguments, argument: str, limit: Limit, dtypes: tuple[torch.dtype, ...]) -> Constraints:
    """Every value of an argument keeps to `limit`."""
    values = getattr(call, argument)
    if holds(values, dtypes):
        yield Constraint(argument, values, limit)


def holds(values: object, dtypes: tuple[torch.dtype, ...]) -> bool:
    return isinstance(values, Tensor) and values.dtype in dtypes and values.numel() > 0


def size_along(tensor: Tensor, dim: int) -> tuple[int, int] | None:
    """A dimension counted from the front, and its size. A scalar counts as a vector of one."""
    shape = tensor.shape or (1,)
    return (dim % len(shape), shape[dim]) if -len(shape) <= dim < len(shape) else None


def as_passed(name: str, values: Tensor) -> tuple[torch.Size, torch.Size] | None:
    """`Limit.shapes` for an argument that `torch.nn` received as `name`, and has reshaped into `values`."""
    shapes = None
    frame: FrameType | None = sys._getframe()
    while frame is not None and owner_of(frame.f_code.co_filename) is Owner.PLUMBING:
        code = frame.f_code
        if name in code.co_varnames[: code.co_argcount]:
            passed = frame.f_locals.get(name)
            if isinstance(passed, Tensor) and passed.numel() == values.numel():
                shapes = (values.shape, passed.shape)
        if code.co_name == "forward":
            break
        frame = frame.f_back
    return shapes
