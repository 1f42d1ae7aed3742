"""Catching calls into compiled code, which never reach torch's dispatcher or only pass through it."""

import ctypes
import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, update_wrapper, wraps
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from surefoot._guard import libraries
from surefoot._guard.imports import when_imported
from surefoot._guard.trace.operators import is_foreign
from surefoot._guard.trace.patches import around, replace
from surefoot._runtime.internals import (
    TRITON_BINDS_GRID,
    TRITON_RUNS,
    OpOverload,
    OpOverloadPacket,
    namespace_of,
    packet_name,
    schema_of,
    triton_binary_name,
    triton_function_name,
    triton_only_compiles,
)

Watch = Callable[..., Any]  # ForeignCalls.run

_SUFFIXES = tuple(EXTENSION_SUFFIXES)
# The types that pybind11, nanobind and Cython give to what they export.
_COMPILED_FUNCTIONS = {"nb_func", "cython_function_or_method"}
_COMPILED_METHODS = {"instancemethod", "nb_method", "method_descriptor"}


class _Watched:
    """Stands in for a compiled function. Like one, it is not bound when it is a class's attribute."""

    def __init__(self, function: Any, run: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        update_wrapper(self, function)
        self._run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    def __reduce__(self) -> str:
        return vars(self)["__name__"]


class Hooks:
    def __init__(self, undo: ExitStack, watch: Watch) -> None:
        self._undo, self._watch = undo, watch
        self._stand_ins: dict[int, _Watched] = {}  # By the id of the function, which each keeps alive.
        around(undo, ExtensionFileLoader, "exec_module", self._load_module)
        around(undo, ctypes.CDLL, "__init__", self._load_library)
        around(undo, OpOverloadPacket, "__call__", self._call_packet)
        around(undo, OpOverload, "__call__", self._call_overload)
        around(undo, torch.cuda.CUDAGraph, "replay", self._replay_graph)
        for place in TRITON_RUNS:
            self._in_triton(*place, self._run_triton)
        self._in_triton(*TRITON_BINDS_GRID, self._bind_triton)
        self._adopt_loaded()

    def _adopt_loaded(self) -> None:
        """`cpp_extension.load` and ctypes list what they load nowhere, so the collector is asked."""
        kinds = {id(kind) for kind in (ModuleType, ctypes.CDLL, *ctypes.CDLL.__subclasses__())}
        objects = [*gc.get_objects(), *sys.modules.values()]  # It lists nothing from before a `gc.freeze`.
        for each in {id(each): each for each in objects if id(type(each)) in kinds}.values():
            if isinstance(each, ModuleType):
                self._adopt_module(each)
            else:
                self._adopt_library(each)
        for module in list(sys.modules.values()) if self._stand_ins else ():
            if type(module) is ModuleType:  # It may have said `from extension import function`.
                for name, value in list(vars(module).items()):
                    if id(value) in self._stand_ins:
                        replace(self._undo, module, name, self._stand_ins[id(value)])

    def _load_module(self, load: Any, loader: ExtensionFileLoader, module: ModuleType) -> None:
        load(loader, module)
        self._adopt_module(module)

    def _adopt_module(self, module: ModuleType) -> None:
        path = vars(module).get("__file__")
        if isinstance(path, str) and path.endswith(_SUFFIXES) and libraries.is_extension(path):
            self._adopt_members(module, module.__name__, path)

    def _adopt_members(self, module: ModuleType, prefix: str, path: str) -> None:
        for name, member in list(vars(module).items()):
            label = f"{prefix}.{name}"
            if isinstance(member, type):
                if member.__module__ == module.__name__:
                    self._adopt_methods(member, label, path)
            elif isinstance(member, ModuleType):
                if (
                    member.__name__.startswith(f"{module.__name__}.")
                    and vars(member).get("__file__", path) == path
                ):
                    self._adopt_members(member, label, path)
            elif isinstance(member, BuiltinFunctionType) or type(member).__name__ in _COMPILED_FUNCTIONS:
                stand_in = _Watched(member, partial(self._watch, label, member, library=path))
                self._stand_ins[id(member)] = stand_in
                replace(self._undo, module, name, stand_in)

    def _adopt_methods(self, kind: type, prefix: str, path: str) -> None:
        for name, member in list(vars(kind).items()):
            is_public = name == "__call__" or not name.startswith("_")
            if is_public and type(member).__name__ in _COMPILED_METHODS:
                method = self._method(f"{prefix}.{name}", getattr(kind, name), path)
                with suppress(TypeError):  # A static type cannot be changed.
                    replace(self._undo, kind, name, method)

    def _method(self, label: str, function: Any, path: str) -> Callable[..., Any]:
        return wraps(function)(lambda *args, **kwargs: self._watch(label, function, args, kwargs, path))

    def _load_library(self, load: Any, library: ctypes.CDLL, *args: Any, **kwargs: Any) -> None:
        load(library, *args, **kwargs)
        self._adopt_library(library)

    def _adopt_library(self, library: ctypes.CDLL) -> None:
        """Each library has a class of its own for its functions, so they stay what ctypes expects."""
        name, functions = vars(library).get("_name"), vars(library).get("_FuncPtr")
        if name and functions and libraries.is_extension(path := libraries.located(str(name))):

            def call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
                label = f"{Path(path).name}:{getattr(function, '__name__', 'function')}"
                return self._watch(label, partial(original, function), args, kwargs, path)

            around(self._undo, functions, "__call__", call)

    def _call_packet(self, call: Any, packet: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An operator that is registered for no particular device is gone before a mode sees it."""
        namespace, _, name = packet_name(packet).partition("::")
        if is_foreign(namespace):
            return self._watch(f"{namespace}.{name}", partial(call, packet), args, kwargs)
        return call(packet, *args, **kwargs)

    def _call_overload(self, call: Any, overload: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_foreign(namespace_of(overload)):
            return self._watch(
                schema_of(overload).name.replace("::", "."), partial(call, overload), args, kwargs
            )
        return call(overload, *args, **kwargs)

    def _replay_graph(self, replay: Any, graph: Any) -> Any:
        return self._watch("CUDAGraph.replay", replay, (graph,), {})

    def _in_triton(self, module: str, kind: str, method: str, handler: Callable[..., Any]) -> None:
        def patch() -> None:
            around(self._undo, getattr(sys.modules[module], kind), method, handler)

        self._undo.callback(when_imported(module, patch))

    def _run_triton(self, run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if triton_only_compiles(kwargs):
            return run(kernel, *args, **kwargs)
        return self._watch(
            f"Triton kernel {triton_function_name(kernel)}", partial(run, kernel), args, kwargs
        )

    def _bind_triton(self, bind: Any, kernel: Any, grid: Any) -> Callable[..., Any]:
        launch, label = bind(kernel, grid), f"Triton kernel {triton_binary_name(kernel)}"
        return lambda *args, **kwargs: self._watch(label, launch, args, kwargs)
