"""Starting processes without paying, each time, for the seconds that torch and Numba take to load."""

import multiprocessing


def process_context(device="cpu"):
    """Processes for a CPU fork from one warm server. Those for a GPU start afresh, as CUDA may require."""
    if device != "cpu":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.warm_parent"])
    return context
