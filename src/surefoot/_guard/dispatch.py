"""Where in torch's dispatcher an operator is checked, and how its call goes on from there.

Most are checked at their backend's kernel, which sees only plain tensors. Constructors, and operators that
torch writes in terms of others, never get that far under their own name, so they are checked earlier.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from surefoot._runtime.internals import (
    OpOverload,
    compilers_decomposition,
    forget_dispatch,
    has_kernel,
    has_kernel_or_fallback,
    is_functional,
    is_transforming,
    jit_trace,
    tracing_mode,
    tracing_mode_keys,
)

Kernel = Callable[..., Any]  # Takes the dispatch keys, then the operator's arguments.

BACKENDS = ("CPU", "CUDA")
_SELECT = "BackendSelect"
_COMPOSITE = "CompositeImplicitAutograd"
_TRACING_MODES = tracing_mode_keys()


def kernels(operator: OpOverload, undo: ExitStack) -> dict[str, Kernel]:
    """What runs now at each key that the guard is to take over."""
    name = operator.name()
    found = {_SELECT: _current(operator, _SELECT)} if has_kernel(name, _SELECT) else {}
    if has_kernel(name, _COMPOSITE):
        # Inference mode skips autograd. A backend kernel would stop the compiler taking the operator apart.
        found.setdefault(_SELECT, partial(_past_selection, operator))
        for key in ("AutogradCPU", "AutogradCUDA"):
            found[key] = partial(_take_apart, operator, _current(operator, key))
        undo.callback(forget_dispatch, operator)
    exists = partial(has_kernel_or_fallback, name)
    return found or {key: _current(operator, key) for key in BACKENDS if exists(key)}


def has_values(args: tuple[Any, ...]) -> bool:
    """Whether a call seen early is on plain tensors. Any other meets the rules of its parts."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    return (
        all(type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ for tensor in tensors)
        and all((tensor.is_cpu or tensor.is_cuda) and not tensor.is_nested for tensor in tensors)
        and not any(map(is_functional, tensors))
        and not is_transforming()
        and not any(map(tracing_mode, _TRACING_MODES))
        and jit_trace() is None
    )


def _current(operator: OpOverload, key: str) -> Kernel:
    return torch.library.get_kernel(operator, key).call_boxed


def _past_selection(operator: OpOverload, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    return operator.redispatch(keys.remove(DispatchKey.BackendSelect), *args, **kwargs)


def _take_apart(
    operator: OpOverload, native: Kernel, keys: DispatchKeySet, /, *args: Any, **kwargs: Any
) -> Any:
    """The compiler has its own form of some operators, which a kernel at this key would hide from it."""
    if decomposition := compilers_decomposition(operator):
        return decomposition(*args, **kwargs)
    return native(keys, *args, **kwargs)
