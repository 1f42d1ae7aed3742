"""Starting processes without paying, each time, for the seconds that torch and Numba take to load."""

import multiprocessing
from contextlib import chdir
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from threading import Lock

_starting = Lock()


def process_context(device="cpu"):
    """Processes for a CPU fork from one warm server. Those for a GPU start afresh, as CUDA may require."""
    if device != "cpu":
        return multiprocessing.get_context("spawn")
    _start_server()
    return multiprocessing.get_context("forkserver")


@cache
def _start_server():
    """It finds `tests` by its working directory, which the first test to ask may have changed."""
    forkserver.set_forkserver_preload(["tests.warm_parent"])
    with _starting, chdir(Path(__file__).parents[1]):
        forkserver.ensure_running()
