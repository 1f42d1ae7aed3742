"""Training batches whose lengths always change, padded to the few shapes that CUDA graphs can hold."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F

from surefoot._engine.loader import Batch
from surefoot._engine.world import World

# Before a tensor's name, this names the `(1,)` int32 that counts its rows without the padding.
REAL = "real_"

_HEADROOM = 1.06
_FRACTIONS = [0.9**step for step in reversed(range(12))]
_ROWS = 128


class Padding:
    """Each tensor has room for the most rows that it has had so far, or all have a fraction of that.

    Lengths are measured before the step, so none overflows. All ranks call this together, and get one shape.

    Args:
        measure: Adds to a batch on the device whatever else has a length that depends on its values. It may
            wait for the device, since it has a stream of its own.

    Attributes:
        has_grown: The last batch needed more room, so no earlier shape will come again.
    """

    def __init__(self, measure: Callable[[Batch], Batch], world: World) -> None:
        self._measure, self._world, self._device = measure, world, world.device
        self._stream = torch.cuda.Stream(self._device, priority=-1) if self._device.type == "cuda" else None
        self._most: list[int] = []
        self.has_grown = False

    def __call__(self, batch: Batch, *, whole_room: bool) -> Batch:
        """On the device, and padded with zeros."""
        with torch.cuda.stream(self._stream):
            batch = self._measure(
                {key: one.to(self._device, non_blocking=True) for key, one in batch.items()}
            )
            padded, rooms = {}, self._rooms([len(one) for one in batch.values()], whole_room)
            for (key, one), room in zip(batch.items(), rooms, strict=True):
                padded[key] = F.pad(one, (0, 0) * (one.ndim - 1) + (0, room - len(one)))
                padded[REAL + key] = one.new_full((1,), len(one), dtype=torch.int32)
        if self._stream:
            (main := torch.cuda.current_stream(self._device)).wait_stream(self._stream)
            for one in padded.values():
                one.record_stream(main)
        return padded

    def _rooms(self, lengths: list[int], whole_room: bool) -> list[int]:
        if self._world.size > 1:
            dist.all_reduce(longest := torch.tensor(lengths, device="cpu"), dist.ReduceOp.MAX)
            lengths = longest.tolist()
        most = self._most or [-1] * len(lengths)
        self.has_grown = not _fit(lengths, most)
        if self.has_grown:
            self._most = list(map(max, most, _scaled(lengths, _HEADROOM)))
        if self.has_grown or whole_room:
            return self._most
        return next(rooms for one in _FRACTIONS if _fit(lengths, rooms := _scaled(self._most, one)))


def _scaled(lengths: list[int], factor: float) -> list[int]:
    return [max(math.ceil(length * factor / _ROWS), 1) * _ROWS for length in lengths]


def _fit(lengths: list[int], rooms: list[int]) -> bool:
    return all(length <= room for length, room in zip(lengths, rooms, strict=True))
