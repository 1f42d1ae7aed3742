"""This process's device, and its place among the ranks that torchrun started."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from surefoot._engine.rendezvous import join_ranks
from surefoot.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This rank's share of the machine's cores."""
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    @property
    def hardware(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return name if self.size == 1 else f"{name}, {self.size} ranks"

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Whether any rank's flag is set. The ranks' hosts wait for each other; their GPUs do not."""
        return flag if self.size == 1 else bool(self.sum(torch.tensor(int(flag))))

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. It must pickle."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part of `items`."""
        return items[self.rank :: self.size]

    def join_shares(self, own: list[T]) -> list[T]:
        """Every rank's results for its `share`, in the order of the items."""
        ranks = self.gather(own)
        return [ranks[index % self.size][index // self.size] for index in range(sum(map(len, ranks)))]

    def barrier(self) -> None:
        self.any(False)

    def from_main(self, function: Callable[[], T]) -> T:
        """Call `function` on the main rank, and give every rank its result or its `InputError`."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = function()
            except InputError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0, device=torch.device("cpu"))
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def main_first(self, function: Callable[[], T]) -> T:
        """Call `function` on the main rank, then on the others, which find its caches filled."""
        results: list[T] = []
        self.from_main(lambda: results.append(function()))
        return results[0] if self.is_main else function()


@contextmanager
def join_world(device_name: str | None) -> Iterator[World]:
    """Choose the device and, under torchrun, join the other ranks."""
    device = choose_device(device_name)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield World(device)
            return
        join_ranks("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        yield World(device, dist.get_rank(), dist.get_world_size())
        # Not after an error: that would wait for ranks which are stuck in a collective.
        dist.destroy_process_group()


def choose_device(name: str | None) -> torch.device:
    """The named device. "cuda" means this rank's GPU, and is the default where there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(
            f"unknown device {name!r}", value=name, hint="Use cpu, cuda or, for one GPU, cuda:1."
        )
    if kind == "cpu":
        return torch.device("cpu")
    number, present = int(index or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if number >= present:
        hint = "Check CUDA_VISIBLE_DEVICES and --nproc-per-node." if present else "Use --device cpu."
        raise InputError(f"there is no cuda:{number}: torch sees {present} GPUs", value=name, hint=hint)
    return torch.device("cuda", number)
