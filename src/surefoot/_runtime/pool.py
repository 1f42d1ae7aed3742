"""Threads for CPU kernels.

Numba's own `parallel=True` kills forked loader workers, so kernels release the GIL and run on this pool.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise
from typing import Any

import numba
import torch

from surefoot._runtime.kernel_cache import remove_outdated, source_key

# Handing work to a thread takes about 50 microseconds.
_LEAST_NANOSECONDS_A_THREAD = 200_000


def cpu_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use. It is vectorised, but NaN and infinity keep their rules."""
    options = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
    key = source_key(sys.modules[function.__module__])
    function.__qualname__ += f"_{key}"
    try:
        kernel = numba.njit(function, cache=True, **options)
    except RuntimeError:  # No writable cache folder: compile again in each process.
        return numba.njit(function, **options)
    if kernel is not function:  # NUMBA_DISABLE_JIT returns the function itself.
        remove_outdated(kernel.stats.cache_path, function.__code__.co_filename, key)
    return kernel


def parallel_for(kernel: Callable[..., None], count: int, *arguments: Any, nanoseconds_each: float) -> None:
    """Call `kernel(start, stop, *arguments)` over `range(count)`, on as many threads as torch uses."""
    threads = torch.get_num_threads()
    parts = min(threads, count, int(count * nanoseconds_each / _LEAST_NANOSECONDS_A_THREAD))
    if parts <= 1:
        kernel(0, count, *arguments)
        return
    own, *others = pairwise(count * part // parts for part in range(parts + 1))
    futures = [_executor(threads - 1).submit(kernel, *span, *arguments) for span in others]
    try:
        kernel(*own, *arguments)
    finally:
        wait(futures)
    for future in futures:
        future.result()


@cache
def _executor(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="surefoot")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)  # Threads do not survive a fork.
