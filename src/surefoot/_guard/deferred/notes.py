"""What is kept of a call until its record is read, and the error that it then becomes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot._guard.checking import broken_by, finding_for
from surefoot._guard.constraints import Evidence, Limit, locate
from surefoot._guard.finding import Call
from surefoot._guard.reporting import error_for
from surefoot._guard.rules import Guarded
from surefoot._guard.sites import Mark
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError


class _Outline(NamedTuple):
    """A tensor whose values do not matter, and whose memory must not be held."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Note(NamedTuple):
    """One check.

    Attributes:
        checked: The shape of the values without their repeats, of which `whole` is the full one.
        call: The call in outline, with the tensors that matter, unless there was no room for them.
    """

    entry: Guarded
    limit: Limit
    mark: Mark
    checked: torch.Size
    whole: torch.Size
    floats: bool
    on_gpu: bool
    call: Call | None = None

    def error(self, fault: Fault) -> InputError:
        value = fault.as_float() if self.floats else fault.value
        evidence = locate(value, fault.position, fault.total, self.checked, self.whole)
        call, evidence = self._unchanged_call(evidence) or (None, evidence)
        finding = finding_for(
            self.entry, self.limit, evidence, self.mark.resolve().called, on_gpu=self.on_gpu
        )
        return error_for(finding, self.mark, call=call)

    def _unchanged_call(self, recorded: Evidence) -> tuple[Call, Evidence] | None:
        """The call, if it still has the recorded fault. The program may have reused its tensors since."""
        if self.call is None:
            return None
        call = self.entry.mapped(self.call, _filled)
        broken = broken_by(call)
        if broken and repr(broken[1]._replace(extremes=None)) == repr(
            recorded
        ):  # NaN is not equal to itself.
            return call, broken[1]
        return None


def in_outline(entry: Guarded, call: Call) -> tuple[Call, int]:
    """The call with only the tensors that its rule reads, and how many bytes those hold."""
    held = 0

    def outline(name: str, value: Any) -> Any:
        nonlocal held
        if name not in entry.reads:
            return _Outline(value.shape, value.dtype, value.device) if isinstance(value, Tensor) else value
        for item in value if type(value) is list else [value]:
            if isinstance(item, Tensor):
                held += item.untyped_storage().nbytes()
        return value.detach() if getattr(value, "requires_grad", False) else value

    return entry.mapped(call, outline), held


def _filled(_: str, value: Any) -> Any:
    if isinstance(value, _Outline):
        return torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)
    return value
