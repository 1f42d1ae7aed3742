"""Puts each rule in front of its operator's kernels, where backward passes and every thread meet it."""

import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from surefoot._guard import deferred as deferred_checks
from surefoot._guard import sites
from surefoot._guard.checking import finding_for
from surefoot._guard.constraints import Constraint, first_broken
from surefoot._guard.finding import Call
from surefoot._guard.reporting import error_for
from surefoot._guard.rules import Guarded, guarded, has_kernel
from surefoot._guard.state import rank

_BACKENDS = ("CPU", "CUDA")
# An operator that torch writes in terms of others is taken apart by autograd, unless that is off.
_COMPOSITE_KEYS = (*_BACKENDS, "AutogradCPU", "AutogradCUDA")
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())

CAPTURE_NOTICE = (
    "surefoot: this program captures a CUDA graph, in which no check can wait for its result, so the graph "
    "is not checked.\n  To check it too: surefoot run --deferred, or surefoot.guard(deferred=True)."
)


class _ThreadState(threading.local):
    inside = False  # A check is running, or an operator that has passed one and needs no more.


_thread = _ThreadState()


class Handle:
    def __init__(self, undo: ExitStack) -> None:
        self.remove = undo.close


def install(deferred: bool) -> Handle:
    """Check every guarded operator in this process, until the handle is removed."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
        for entry in guarded().values():
            composite = has_kernel(entry.operator.name(), "CompositeImplicitAutograd")
            for key, original in _kernels(entry, composite).items():
                kernel = _checked(entry, original.call_boxed, deferred, composite)
                library.impl(entry.operator, kernel, key, with_keyset=True, allow_override=True)
        if deferred:
            deferred_checks.watch_graphs(undo)
        return Handle(undo.pop_all())


def _kernels(entry: Guarded, composite: bool) -> dict[str, Any]:
    """All are looked up before any is replaced, since torch works some out from the others."""
    name = entry.operator.name()
    return {
        key: torch.library.get_kernel(entry.operator, key)
        for key in (_COMPOSITE_KEYS if composite else _BACKENDS)
        if torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key)
    }


def _checked(entry: Guarded, run: Callable[..., Any], deferred: bool, composite: bool) -> Callable[..., Any]:
    check = _check_later if deferred and not entry.rule.never_deferred else _check_now

    def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.inside or (composite and not _has_values(args)):
            return run(keys, *args, **kwargs)
        _thread.inside = True
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                call = check(entry, Call(entry.operator, args, kwargs))
            return run(keys, *call.args, **call.kwargs)
        finally:
            _thread.inside = False

    # Between two compiled graphs, torch.compile would try to compile this frame and those below it.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def _has_values(args: tuple[Any, ...]) -> bool:
    """Whether a call at the level of autograd is a real one. The others meet the rules of their parts."""
    return (
        all(type(value).__torch_dispatch__ is Tensor.__torch_dispatch__ for value in _tensors(args))
        and not any(torch._is_functional_tensor(value) or value.is_meta for value in _tensors(args))
        and not torch._C._are_functorch_transforms_active()
        and not any(torch._C._get_dispatch_mode(key) for key in _TRACING_MODES)
        and torch._C._get_tracing_state() is None
    )


def _tensors(args: tuple[Any, ...]) -> list[Tensor]:
    return [value for value in args if isinstance(value, Tensor)]


def _check_now(entry: Guarded, call: Call) -> Call:
    if deferred_checks.is_capturing():
        _tell_of_capture()
    else:
        _raise_if_broken(entry, call, list(entry.rule.constraints(entry.bind(call.args, call.kwargs))))
    return call


def _check_later(entry: Guarded, call: Call) -> Call:
    arguments = entry.bind(call.args, call.kwargs)
    for constraint in entry.rule.constraints(arguments):
        if deferred_checks.can_defer(constraint):
            harmless = deferred_checks.screen(entry, call, constraint)
            if harmless is not constraint.values:
                repaired = constraint.repair(harmless) if constraint.repair else harmless
                setattr(arguments, constraint.argument, repaired)
        elif not deferred_checks.is_capturing():
            _raise_if_broken(entry, call, [constraint])
    return entry.rebuilt(call, arguments)


def _raise_if_broken(entry: Guarded, call: Call, constraints: list[Constraint]) -> None:
    if broken := first_broken(constraints):
        deferred_checks.raise_pending()  # An earlier fault may be the cause of this one.
        (_, values, limit, _), evidence = broken
        mark = sites.capture()
        finding = finding_for(entry, limit, evidence, mark.resolve().called, on_gpu=values.is_cuda)
        raise error_for(finding, mark, call=call, culprit=_culprit(entry, call, broken[0]))


def _culprit(entry: Guarded, call: Call, constraint: Constraint) -> Tensor:
    """The program's own tensor, which tracing knows, where the check read one worked out from it."""
    named = vars(entry.bind(call.args, call.kwargs))
    own = named.get(constraint.limit.name, named[constraint.argument])
    return own if isinstance(own, Tensor) else constraint.values


@cache
def _tell_of_capture() -> None:
    if not rank():
        print(CAPTURE_NOTICE, file=sys.stderr, flush=True)
