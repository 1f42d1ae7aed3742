"""Runs the Triton kernels without a GPU, in a child process, checking every address that they touch."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch

from surefoot._runtime.compiling import held


class Launch(NamedTuple):
    """One variant of a kernel, as much as is needed to compile it."""

    module: str
    name: str
    dtypes: tuple[torch.dtype | None, ...]
    constants: tuple
    limits: tuple[int, int | None]


_launches = set()
_extents = []
_patched_modules = set()


class Interpreter:
    def __init__(self):
        self._child = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), initializer=_interpret_kernels
        )

    def run(self, function, *arguments):
        """Call `function` where operators on CPU tensors use their Triton kernels. Returns the launches."""
        return self._child.submit(_record_launches, function, arguments).result()

    def close(self):
        self._child.shutdown()


def _record_launches(function, arguments):
    _launches.clear()
    function(*arguments)
    return set(_launches)


def _interpret_kernels():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder

    from surefoot._runtime import declare, launch

    torch.set_num_threads(1)
    # This fills `torch.empty` with NaN, so that an output which is not written shows.
    torch._C._set_deterministic_algorithms(True)
    warnings.simplefilter("ignore", RuntimeWarning)  # Masked lanes compute on anything.
    declare._load = lambda family, on_gpu: import_module(f"{family}.gpu")
    launch.Kernel._run = _run
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # It computes checks that never fire.
    interpreter._patch_lang = _once_a_module(interpreter._patch_lang)
    InterpreterBuilder.create_fma = _fused_multiply_add
    for method, pointer_at, mask_at in (
        ("create_masked_load", 0, 1),
        ("create_masked_store", 0, 2),
        ("create_atomic_rmw", 1, 3),
        ("create_atomic_cas", 0, None),
    ):
        setattr(
            InterpreterBuilder, method, _bounded(getattr(InterpreterBuilder, method), pointer_at, mask_at)
        )


def _run(kernel, programs, arguments, constants, limits):
    if held.launches is not None:  # As at a first call, so that reading a result too soon shows.
        held.launches.append(partial(_run, kernel, programs, arguments, constants, limits))
        return
    pointers = arguments[: len(kernel.pointers)]
    _extents[:] = [_extent(tensor) for tensor in pointers if tensor is not None and tensor.numel()]
    dtypes = tuple(None if tensor is None else tensor.dtype for tensor in pointers)
    _launches.add(
        Launch(kernel.function.__module__, kernel.function.__name__, dtypes, tuple(constants), limits)
    )
    detached = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
    _patched_modules.clear()
    kernel.jit[(programs,)](*detached, *constants)


def _once_a_module(patch):
    """Triton patches its whole language again at each call of a device function, which is slow."""

    def once(function):
        if function.__module__ in _patched_modules:
            return None
        _patched_modules.add(function.__module__)
        return patch(function)

    return once


def _fused_multiply_add(_builder, x, y, z):
    """The interpreter rounds twice, and a GPU once."""
    exact = x.data.astype(np.longdouble) * y.data + z.data
    return type(z)(exact.astype(z.data.dtype), z.dtype.scalar)


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _bounded(access, pointer_at, mask_at):
    def checked(builder, *arguments):
        addresses = arguments[pointer_at].data
        if mask_at is not None:
            addresses = addresses[np.broadcast_to(arguments[mask_at].data, addresses.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(first <= low and high <= last for first, last in _extents):
                raise IndexError(f"{access.__name__} is out of bounds")
        return access(builder, *arguments)

    return checked
