"""A step on garbage, in which the dozens of kernels that train a network all start to compile at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from surefoot._engine.buffer_backup import BufferBackup
from surefoot._runtime.compiling import rehearsing_streams
from surefoot._runtime.internals import count_modes, has_hooks
from surefoot.models._spec import is_built_in


def rehearse(model: nn.Module, forward: Callable[[], Sequence[Tensor]]) -> None:
    """It leaves no trace, and so is only for our own models while nothing watches them."""
    is_watched = count_modes() or torch.is_anomaly_enabled() or any(map(has_hooks, model.modules()))
    if is_watched or not is_built_in(model):
        return
    stream, buffers = torch.cuda.current_stream(), BufferBackup(model)
    buffers.keep()
    rehearsing_streams.add(stream)
    try:
        with torch.random.fork_rng([stream.device]):
            if outputs := [each for each in forward() if each.requires_grad]:
                trained = [each for each in model.parameters() if each.requires_grad]
                torch.autograd.grad(outputs, trained, [each.detach() for each in outputs], allow_unused=True)
    finally:
        rehearsing_streams.remove(stream)
        buffers.put_back()
