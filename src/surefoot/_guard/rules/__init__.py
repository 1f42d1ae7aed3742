"""The rules, matched with the operators of the torch that is installed."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surefoot._guard.finding import Call
from surefoot._guard.rules.rule import Arguments, Rule
from surefoot._guard.rules.table import RULES
from surefoot._runtime.internals import OpOverload, has_kernel, is_dispatched, schema_of


class Guarded:
    """One overload of an operator, with its rule."""

    def __init__(self, operator: OpOverload, rule: Rule) -> None:
        self.operator, self.rule = operator, rule
        self.reads = rule.reads.split()
        parameters = schema_of(operator).arguments
        self._names = [parameter.name for parameter in parameters]
        self._defaults = {parameter.name: parameter.default_value for parameter in parameters}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        arguments = Arguments(**self._defaults)
        vars(arguments).update(zip(self._names, args, strict=False), **kwargs)
        return arguments

    def mapped(self, call: Call, change: Callable[[str, Any], Any]) -> Call:
        """The same call, with `change(name, value)` for each argument."""
        kwargs = {name: change(name, value) for name, value in call.kwargs.items()}
        return Call(self.operator, tuple(map(change, self._names, call.args)), kwargs)


@cache
def guarded() -> dict[str, Guarded]:
    """By names such as "aten.gather.default"."""
    return {
        str(operator): Guarded(operator, rule)
        for rule in RULES
        for kernel in rule.kernels.split()
        for operator in _overloads(kernel)
    }


def values_that_matter(call: Call) -> list[Tensor]:
    """The tensors whose values the call's rule reads. Of the others it needs only shape and type."""
    entry = guarded()[str(call.operator)]
    arguments = entry.bind(call.args, call.kwargs)
    read = [getattr(arguments, name) for name in entry.reads]
    items = [item for value in read for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in items if isinstance(item, Tensor)]


def _overloads(kernel: str) -> Iterator[OpOverload]:
    """The one named, or else the default and those with a kernel of their own. The rest call these."""
    name, _, named = kernel.partition(".")
    packet = getattr(torch.ops.aten, name)
    for overload in [named] if named else packet.overloads():
        full = f"aten::{name}.{overload}".removesuffix(".default")
        if not is_dispatched(full):  # Some exist only in TorchScript.
            continue
        if named or overload == "default" or has_kernel(full, "CPU") or has_kernel(full, "CUDA"):
            yield getattr(packet, overload)
