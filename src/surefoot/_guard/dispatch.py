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
from torch._ops import OpOverload

from surefoot._guard.rules import has_kernel

Kernel = Callable[..., Any]  # Takes the dispatch keys, then the operator's arguments.

BACKENDS = ("CPU", "CUDA")
_SELECT = "BackendSelect"
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def kernels(operator: OpOverload, undo: ExitStack) -> dict[str, Kernel]:
    """What runs now at each key that the guard is to take over."""
    name = operator.name()
    found = {_SELECT: _current(operator, _SELECT)} if has_kernel(name, _SELECT) else {}
    if has_kernel(name, _COMPOSITE.name):
        # Inference mode skips autograd. A backend kernel would stop the compiler taking the operator apart.
        found.setdefault(_SELECT, partial(_past_selection, operator))
        for key in ("AutogradCPU", "AutogradCUDA"):
            found[key] = partial(_take_apart, operator, _current(operator, key))
        undo.callback(operator._dispatch_cache.clear)
    exists = partial(torch._C._dispatch_has_computed_kernel_for_dispatch_key, name)
    return found or {key: _current(operator, key) for key in BACKENDS if exists(key)}


def has_values(args: tuple[Any, ...]) -> bool:
    """Whether a call seen early is on plain tensors. Any other meets the rules of its parts."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    return (
        all(type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ for tensor in tensors)
        and all((tensor.is_cpu or tensor.is_cuda) and not tensor.is_nested for tensor in tensors)
        and not any(map(torch._is_functional_tensor, tensors))
        and not torch._C._are_functorch_transforms_active()
        and not any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
        and torch._C._get_tracing_state() is None
    )


def _current(operator: OpOverload, key: str) -> Kernel:
    return torch.library.get_kernel(operator, key).call_boxed


def _past_selection(operator: OpOverload, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    return operator.redispatch(keys.remove(DispatchKey.BackendSelect), *args, **kwargs)


def _take_apart(
    operator: OpOverload, native: Kernel, keys: DispatchKeySet, /, *args: Any, **kwargs: Any
) -> Any:
    """The compiler has its own form of some operators, which a kernel at this key would hide from it."""
    is_compiling = torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher)
    if is_compiling and _COMPOSITE in operator.py_kernels:
        return operator.py_kernels[_COMPOSITE](*args, **kwargs)
    return native(keys, *args, **kwargs)
