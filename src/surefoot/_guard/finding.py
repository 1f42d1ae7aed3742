"""What a check finds, and the call in which it found it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot._runtime.internals import OpOverload


@dataclass(frozen=True)
class Finding:
    """One fault, in the words of the report.

    Attributes:
        op: The operator as users know it, such as `cross_entropy`.
        problem: What is wrong, as a sentence.
        kernel: The ATen kernel that would have read the value.
        hint: Counts, and the likely cause.
        caught_as: What torch itself raises here, on CPU and on GPU.
        torch_says: The message of torch's own error on the CPU.
    """

    op: str
    problem: str
    kernel: str | None = None
    argument: str | None = None
    value: int | float | None = None
    position: tuple[int, ...] | None = None
    allowed: str | None = None
    hint: str | None = None
    caught_as: tuple[type[Exception], ...] = (RuntimeError,)
    torch_says: str | None = None


@dataclass(frozen=True)
class Call:
    """An operator and its inputs: what a replay needs."""

    operator: "OpOverload"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
