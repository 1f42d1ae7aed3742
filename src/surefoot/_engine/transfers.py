"""Copies between the host and the GPU. They go through pinned memory, so the host does not wait for them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

# An array or a tensor anywhere, or a list of them with one shape, which stands for their stack.
Input = Tensor | np.ndarray | list[Any]

_MOST_BYTES_PINNED = 2**26  # A copy. torch keeps pinned memory for good, and the system cannot page it out.

_loaders: list[None] = []  # An entry for each pool of them that is at work.


@contextmanager
def loaders_at_work() -> Iterator[None]:
    """Meanwhile a copy keeps to its own thread. torch's team would spin on the cores that they need."""
    _loaders.append(None)
    try:
        yield
    finally:
        _loaders.pop()


def staging(shape: Sequence[int], dtype: torch.dtype | np.dtype, device: torch.device) -> Tensor:
    """An empty tensor on the host, to fill through `.numpy()`. It goes to `device` with no further copy."""
    if not isinstance(dtype, torch.dtype):
        dtype = torch.from_numpy(np.empty(0, dtype)).dtype
    is_small = int(np.prod(shape)) * dtype.itemsize <= _MOST_BYTES_PINNED
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=device.type == "cuda" and is_small)


def staged(value: Input, device: torch.device) -> Tensor:
    """`value`, ready for a copy to `device` that does not wait."""
    if isinstance(value, Tensor) and (value.is_cuda or device.type != "cuda" or value.is_pinned()):
        return value
    is_stack = isinstance(value, list)
    parts = [_as_tensor(part) for part in (value if isinstance(value, list) else [value])]
    if parts[0].is_cuda:
        for part in parts:  # It may have been sent ahead.
            part.record_stream(torch.cuda.current_stream(device))
        stack = parts[0][None] if len(parts) == 1 else torch.stack(parts)
    elif len(parts) == 1 and (device.type != "cuda" or parts[0].nbytes > _MOST_BYTES_PINNED):
        stack = parts[0].contiguous()[None]
    else:
        stack = staging((len(parts), *parts[0].shape), parts[0].dtype, device)
        for place, part in enumerate(parts):
            _copy(stack[place], part)
    return stack if is_stack else stack[0]


def upload(value: Input, device: torch.device) -> Tensor:
    return staged(value, device).to(device, non_blocking=True)


def send_ahead(array: np.ndarray, device: torch.device) -> Tensor:
    """Upload from a thread that loads samples, beside the model's kernels. Give the result to `staged`."""
    with torch.cuda.stream(stream := _upload_stream(device)):
        pinned = staging(array.shape, array.dtype, device)
        np.copyto(pinned.numpy(), array)
        sent = pinned.to(device, non_blocking=True)
    stream.synchronize()
    return sent


_upload_stream = cache(torch.cuda.Stream)


def start_download(tensor: Tensor) -> Tensor:
    """A copy on the host, which is whole once the stream has come this far."""
    return tensor.to("cpu", non_blocking=tensor.nbytes <= _MOST_BYTES_PINNED)


def unpinned(tensor: Tensor) -> Tensor:
    """What `start_download` gave, in ordinary memory, since the user may keep any number of results."""
    return _copy(torch.empty_like(tensor), tensor) if tensor.is_pinned() else tensor


def _copy(target: Tensor, source: Tensor) -> Tensor:
    if not _loaders or source.dtype == torch.bfloat16:  # numpy has no such type.
        return target.copy_(source)
    np.copyto(target.numpy(), source.detach().numpy())
    return target


def _as_tensor(value: Tensor | np.ndarray) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not value.flags.writeable or min(value.strides, default=0) < 0:  # torch takes neither.
        value = np.array(value, order="C")
    return torch.from_numpy(value)
