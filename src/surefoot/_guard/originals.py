"""The error that torch itself gives for a faulty call, so that code which matches on it still does.

Its class and words vary with the release, and with shapes and strides, so torch is asked: the call is run on
the CPU, with scratch tensors for whatever it writes. The rule says when that is safe.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surefoot._guard.finding import Call, Finding
from surefoot._guard.rules import Guarded
from surefoot._guard.state import thread
from surefoot._runtime.internals import no_subclass_hooks, schema_of, unseen_by_modes

_MOST_COPIED_ELEMENTS = 2**28


def with_torchs_error(finding: Finding, entry: Guarded, call: Call) -> Finding:
    was_inside, thread.inside = thread.inside, True
    try:
        # No failure here may hide the fault.
        with suppress(Exception), no_subclass_hooks(), unseen_by_modes(), torch.no_grad():
            if error := _refusal(entry, call, finding.op):
                # Only where torch's is one may it be an IndexError, which ends a loop over a sequence.
                kinds = [kind for kind in finding.caught_as if kind is not IndexError]
                return replace(finding, caught_as=(type(error), *kinds), torch_says=str(error))
    finally:
        thread.inside = was_inside
    return finding


def _refusal(entry: Guarded, call: Call, op: str) -> Exception | None:
    schema = schema_of(entry.operator)
    if "backward" in schema.name or not entry.rule.safe_on_cpu(entry.bind(call.args, call.kwargs)):
        return None
    written = {each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write}
    copied = 0

    def on_cpu(name: str, value: Any) -> Any:
        nonlocal copied
        if isinstance(value, list):
            return [on_cpu(name, item) for item in value]
        if not isinstance(value, Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        is_read = name in entry.reads
        # A deferred check has expanded a single zero in place of each tensor that it did not keep.
        if value.is_cpu and name not in written and (is_read or 0 not in value.stride()):
            return value
        if (copied := copied + value.numel()) > _MOST_COPIED_ELEMENTS:
            raise MemoryError
        return value.to("cpu", copy=True) if is_read else torch.empty_like(value, device="cpu")

    trial = entry.mapped(call, on_cpu)
    if any(each.name == "generator" for each in schema.arguments):
        trial = _with_own_generator(entry, trial)
    try:
        entry.operator(*trial.args, **trial.kwargs)
        if entry.rule.then:
            entry.rule.then(entry.bind(trial.args, trial.kwargs), op)
    except NotImplementedError:  # A dtype that only the GPU takes.
        return None
    except (IndexError, RuntimeError) as error:
        return error.with_traceback(None)
    return None


def _with_own_generator(entry: Guarded, call: Call) -> Call:
    """The program's random numbers stay as they were."""
    named = vars(entry.bind(call.args, call.kwargs)) | {"generator": torch.Generator("cpu")}
    return Call(entry.operator, (), named)
