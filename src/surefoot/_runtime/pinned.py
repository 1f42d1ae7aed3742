"""Host memory that a kernel writes to, and the wait before it is read."""

from functools import lru_cache

import torch

from surefoot._runtime.internals import raw_stream, storage_at


def view_of_pinned(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The same bytes as a tensor on the GPU, whose kernels reach pinned memory at the host's address."""
    storage = storage_at(pinned.data_ptr(), device, pinned.nbytes)
    return torch.empty(0, dtype=pinned.dtype, device=device).set_(storage).view(pinned.shape)


def wait_for_stream(device: int) -> None:
    _current_stream(device, raw_stream(device)).synchronize()


@lru_cache(maxsize=256)
def _current_stream(device: int, _handle: int) -> torch.cuda.Stream:
    """Making the Python object costs more than the wait."""
    return torch.cuda.current_stream(device)
