"""Running a function on several ranks of a process group, on this machine alone."""

import os
import pickle
import socket
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests.processes import process_context


def run_on_ranks(function, ranks, *args, backend="gloo", device="cpu", timeout=300):
    """Return `function(rank, device, *args)` from each of `ranks` new processes, in rank order.

    `function` must be importable, and `device` is "cpu" or "cuda". Ranks get a GPU each while there are
    enough, and share them otherwise. A rank that raises, dies or outlasts `timeout` seconds fails the test.
    Starting GPU ranks takes seconds, so loop over cases inside `function`.
    """
    context = process_context(device)
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        group = {
            "backend": backend,
            "init_method": (Path(folder) / "rendezvous").as_uri(),
            "world_size": ranks,
            "timeout": timedelta(seconds=timeout),
        }
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, rank, group, device, function, args))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _collect(pipes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
            for pipe in pipes:
                pipe.close()


def _collect(pipes, timeout):
    deadline = time.monotonic() + timeout
    waiting, results = {pipe: rank for rank, pipe in enumerate(pipes)}, [None] * len(pipes)
    while waiting:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        assert ready, f"ranks {sorted(waiting.values())} did not finish in {timeout} s"
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                results[rank], failure = pickle.loads(pipe.recv_bytes())
            except EOFError:
                failure = "its process died"
            assert failure is None, f"rank {rank} failed: {failure}"
    return results


def _serve(pipe, rank, group, device, function, args):
    try:
        device = _join(rank, group, torch.device(device))
        # Plain pickle sends tensors by value; multiprocessing's would point into this process.
        reply = pickle.dumps((function(rank, device, *args), None))
    except Exception:
        reply = pickle.dumps((None, traceback.format_exc()))
    pipe.send_bytes(reply)
    with suppress(EOFError):
        pipe.recv()  # leaving early would break a collective that a slower rank is still in


def _join(rank, group, device):
    torch.set_num_threads(1)
    loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    if device.type == "cuda":
        if torch.cuda.device_count() < group["world_size"]:
            # NCCL refuses two ranks on one GPU unless it takes them for different machines.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(rank=rank, **group)
    return device
