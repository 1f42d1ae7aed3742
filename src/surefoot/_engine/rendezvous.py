"""Joining the ranks that torchrun started, also after it has restarted them."""

import time

import torch.distributed as dist

_SECONDS_BETWEEN_POLLS = 0.01


def join_ranks(backend: str) -> None:
    """torchrun's store outlives a restart, so each attempt needs keys of its own, or a new rank would dial
    a dead one's address. Its restart count cannot name them: that may differ between machines."""
    shared, rank, size = next(dist.rendezvous("env://", timeout=dist.default_pg_timeout))
    store = dist.PrefixStore("surefoot", shared)
    attempt = _announce_attempt(store, size - 1) if rank == 0 else _ask_for_attempt(store)
    dist.init_process_group(backend, store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)


def _ask_for_attempt(store: dist.Store) -> str:
    """The ticket is new, so only a living main rank can have answered it."""
    attempt = store.get(f"answer/{store.add('tickets', 1)}").decode()
    store.add(f"{attempt}/told", 1)
    return attempt


def _announce_attempt(store: dist.Store, others: int) -> str:
    attempt, answered = f"attempt{store.add('attempts', 1)}", 0
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    while store.add(f"{attempt}/told", 0) < others:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("timed out waiting for the other ranks to start")
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"answer/{answered}", attempt)
        time.sleep(_SECONDS_BETWEEN_POLLS)
    return attempt
