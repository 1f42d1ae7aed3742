"""What tracing and reports ask of the GPU. None of it starts CUDA in a process that has not."""

from collections.abc import Iterable

import torch

from surefoot._runtime.internals import is_stream_capturing, spin_gpu

in_use = torch.cuda.is_initialized  # False in a forked worker, which must leave the GPU alone.


def is_capturing() -> bool:
    """Whether kernels are being recorded in a CUDA graph. Waiting would spoil the recording."""
    return in_use() and is_stream_capturing()


def current() -> int | None:
    return torch.cuda.current_device() if in_use() else None


def wait_for_everything(devices: Iterable[int] = ()) -> None:
    """Raise what foreign code has left behind, on any stream of these GPUs and of the current one."""
    if in_use():
        for device in {*devices, torch.cuda.current_device()}:
            torch.cuda.synchronize(device)


def raise_refused_launch() -> None:
    """Waiting does not reveal a launch that CUDA refused. torch looks for one after each of its own."""
    if in_use():
        spin_gpu(1)


def lasting_fault(devices: Iterable[int] = ()) -> RuntimeError | None:
    """The error that has ruined this process's use of the GPU, if one has."""
    try:
        if not is_capturing():
            wait_for_everything(devices)
    except RuntimeError as fault:
        return fault
    return None


def capability() -> tuple[int, int] | None:
    return torch.cuda.get_device_capability() if in_use() else None


def memory() -> tuple[int, int, int] | None:
    """The current GPU's free bytes, its total, and those that torch holds."""
    try:
        return (*torch.cuda.mem_get_info(), torch.cuda.memory_reserved()) if in_use() else None
    except RuntimeError:  # There was no room even for a context.
        return None
