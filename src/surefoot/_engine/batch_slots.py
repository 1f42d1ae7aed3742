"""Handing batches from loader workers to the trainer through memory that is mapped once.

torch maps fresh shared memory for every tensor, and its page faults cost more than a small model's step.
"""

import mmap
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from surefoot._engine.task import Batch
from surefoot.errors import InputError

_ALIGNMENT = 64
_HEADROOM = 2  # Point clouds vary in size. Pages that no batch reaches cost nothing.


class _Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Parked(NamedTuple):
    """Where a batch's tensors lie in the slots."""

    places: dict[str, _Place]


class BatchSlots(Dataset[Parked | Batch | InputError]):
    """`batches`, parked in a ring that forked workers share. One too large for a slot is passed on as is.

    A slot is written again `count` steps later, so fewer than that may be asked for ahead.
    """

    def __init__(self, batches: Dataset[Batch | InputError], example: Batch, count: int) -> None:
        self._batches, self._count, self._slot_bytes = batches, count, _HEADROOM * _bytes_of(example)
        self._memory = mmap.mmap(-1, max(count * self._slot_bytes, 1))

    def __getitem__(self, step: int) -> Parked | Batch | InputError:
        batch = self._batches[step]
        if isinstance(batch, InputError) or _bytes_of(batch) > self._slot_bytes:
            return batch
        offset, places = step % self._count * self._slot_bytes, {}
        for name, tensor in batch.items():
            array = tensor.numpy()
            places[name] = _Place(offset, array.shape, array.dtype)
            self._view(places[name])[...] = array
            offset += _aligned(array.nbytes)
        return Parked(places)

    def collect(self, parked: Parked, *, pinned: bool) -> Batch:
        batch = {}
        for name, place in parked.places.items():
            view = self._view(place)
            batch[name] = torch.empty_like(torch.from_numpy(view), pin_memory=pinned)
            batch[name].numpy()[...] = view  # torch would copy on all cores, which the workers need.
        return batch

    def _view(self, place: _Place) -> np.ndarray:
        return np.ndarray(place.shape, place.dtype, self._memory, place.offset)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _bytes_of(batch: Batch) -> int:
    return sum(_aligned(tensor.nbytes) for tensor in batch.values())
