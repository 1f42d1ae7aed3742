"""Turning the guard on and off. It is process-wide, so nested guards share one set of checks."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from surefoot._guard import compiling, deferred, interception
from surefoot._guard.settings import Settings
from surefoot._guard.state import state
from surefoot._runtime.internals import uncompiled


class _Mode(NamedTuple):
    deferred: bool
    trace: bool
    eager: bool


_lock = threading.RLock()
_installed = ExitStack()


def begin(settings: Settings) -> None:
    with _lock:
        if not state.levels:
            state.steps = 0
            state.told.clear()
        if settings.report or not state.levels:
            state.filed.clear()
        _switch([*state.levels, settings])


def end(settings: Settings) -> None:
    with _lock:
        _switch([level for level in state.levels if level is not settings])
        deferred.forget(settings)


def raise_pending() -> None:
    """Raise the first fault that deferred checks have found and not yet raised."""
    mode = _mode(state.levels)
    if mode and mode.deferred:
        deferred.raise_pending()


def _mode(levels: list[Settings]) -> _Mode | None:
    """The innermost guard says whether to defer. Tracing and running eagerly hold for all inside them."""
    if not levels:
        return None
    trace = any(level.trace for level in levels)
    return _Mode(levels[-1].deferred and not trace, trace, any(level.eager for level in levels))


def _switch(levels: list[Settings]) -> None:
    old, new = _mode(state.levels), _mode(levels)
    if new != old:
        _installed.close()
        try:
            _install(new)
        except BaseException:
            _installed.close()
            _install(old)
            raise
    state.levels = levels


def _install(mode: _Mode | None) -> None:
    if mode is None:
        return
    _installed.callback(interception.install(mode.deferred).remove)
    if mode.deferred:
        _installed.enter_context(register_optimizer_step_pre_hook(_check_before_step))
    _installed.enter_context(register_optimizer_step_post_hook(_count_step))
    if mode.eager or not mode.trace:  # The tracer runs compiled code eagerly, and says so itself.
        compiling.watch(_installed, eager=mode.eager)
    if mode.trace:
        from surefoot._guard.trace.tracer import Tracer

        state.tracer = Tracer()
        _installed.callback(setattr, state, "tracer", None)
        _installed.callback(state.tracer.stop)


def _step_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    """An optimizer hook that runs between compiled graphs, or not at all if it would split a whole one."""
    between_graphs = uncompiled(hook)

    def run(optimizer: Optimizer, *arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            return hook(optimizer, *arguments)
        # torch's optimizers that have this option break the graph themselves.
        return between_graphs(optimizer, *arguments) if "differentiable" in optimizer.defaults else None

    return run


@_step_hook
def _check_before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise_pending()
    # Lightning and L-BFGS run the forward and backward passes inside the step.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _checked(kwargs["closure"])}
    if len(args) == 2 and type(args[1]) in (FunctionType, MethodType, partial):
        return (args[0], _checked(args[1])), kwargs
    return None


def _checked(closure: Callable[..., Any]) -> Callable[..., Any]:
    def run_and_check(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        raise_pending()
        return loss

    return run_and_check


@_step_hook
def _count_step(*_: object) -> None:
    state.steps += 1
