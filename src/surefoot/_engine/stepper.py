"""One training step: forward, backward and update, replayed as a CUDA graph where it can be."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surefoot._engine.optimizer import Optimizer
from surefoot._engine.precision import autocast
from surefoot._engine.settings import TrainSettings
from surefoot._engine.task import Batch, Objective
from surefoot._engine.world import World
from surefoot.errors import InputError

# Steps before capture, in which kernels compile, the optimizer makes its state and DDP settles its buckets.
_EAGER_STEPS_ALONE = 2
_EAGER_STEPS_UNDER_DDP = 11
_MOST_GRAPHS = 32  # Batches of further shapes run eagerly.

_Shapes = tuple[torch.Size, ...]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    values: Tensor


@contextmanager
def training_stream(device: torch.device) -> Iterator[None]:
    """Make and use a `Stepper` in this. Capture needs a stream other than the default, and autograd ties
    each parameter to the stream of its first use, so everything runs on the one that will be captured."""
    if device.type != "cuda":
        yield
        return
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream(device).wait_stream(stream)


def seed_step(seed: int, step: int, device: torch.device) -> None:
    """Alike on all ranks, so that dropout does not depend on how the batch is split."""
    seed = int(np.random.SeedSequence([seed, 2, step]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Stepper:
    """Call it inside `training_stream` and `deferred_checks`.

    Attributes:
        names: Of the values that a call returns: the objective's, then "gradient_norm".
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        optimizer: Optimizer,
        settings: TrainSettings,
        world: World,
    ) -> None:
        self._network = model if world.size == 1 else _replicated(model, world)
        self._objective, self._optimizer = objective, optimizer
        self._precision, self._world, self._device = settings.precision, world, world.device
        self.names: list[str] = []

        capturable = world.device.type == "cuda" and objective.fixed_shapes
        if settings.cuda_graph is True and not capturable:
            raise InputError("cuda_graph=true needs a GPU and fixed shapes", hint="Leave it at auto.")
        self.uses_graph = capturable and settings.cuda_graph is not False
        self._eager_steps_left = _EAGER_STEPS_ALONE if world.size == 1 else _EAGER_STEPS_UNDER_DDP
        self._graphs: dict[_Shapes, _Captured] = {}
        self._shapes_run: set[_Shapes] = set()

    def __call__(self, batch: Batch, rate: float) -> Tensor:
        """Queue one step. The values are on the device, and the next call may overwrite them."""
        self._optimizer.set_rate(rate)
        captured = self._graph_for(batch) if self.uses_graph else None
        if captured is None:
            self._eager_steps_left -= 1
            return self._step(
                {key: value.to(self._device, non_blocking=True) for key, value in batch.items()}
            )
        for key, value in batch.items():
            captured.inputs[key].copy_(value, non_blocking=True)
        captured.graph.replay()
        return captured.values

    def close(self) -> None:
        """Free the graphs. NCCL cannot shut down while one holds its kernels."""
        self._graphs.clear()

    def _graph_for(self, batch: Batch) -> _Captured | None:
        shapes = tuple(value.shape for value in batch.values())
        # NCCL needs all ranks to capture and replay together, so each keeps to the shapes that it met first.
        if self._world.size > 1 and self._world.any(bool(self._shapes_run - {shapes})):
            return None
        if shapes not in self._shapes_run:  # It runs eagerly once, to compile kernels and fill caches.
            self._shapes_run.add(shapes)
        elif shapes not in self._graphs and self._eager_steps_left <= 0 and len(self._graphs) < _MOST_GRAPHS:
            self._graphs[shapes] = self._capture(batch)
        return self._graphs.get(shapes)

    def _step(self, batch: Batch) -> Tensor:
        with autocast(self._precision, self._device):
            values = self._objective.loss(self._network, batch)
        values["loss"].backward()
        values["gradient_norm"] = self._optimizer.step(values["loss"])
        self.names = list(values)
        return torch.stack([value.detach().float() for value in values.values()])

    def _capture(self, batch: Batch) -> _Captured:
        inputs = {key: torch.empty_like(value, device=self._device) for key, value in batch.items()}
        # Nothing made in a step outlives the next one's start, so the graphs can share their memory.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # Collecting an older graph during the capture would end it.
        # NCCL's watchdog thread goes on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
            values = self._step(inputs)
        return _Captured(graph, inputs, values)


def _replicated(model: nn.Module, world: World) -> nn.Module:
    network = DistributedDataParallel(model, gradient_as_bucket_view=True)
    network.broadcast_buffers = False  # SyncBatchNorm keeps them equal.
    if world.device.type == "cpu":
        network.register_comm_hook(world, _mean_in_rank_order)
    return network


def _mean_in_rank_order(world: World, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """An all-reduce adds in an order set by the buckets, which differ on the first step of a resume."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(world.size)]
    gathering = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    return gathering.then(lambda done: (done.wait(), sum(parts[1:], parts[0]) / world.size)[1])
