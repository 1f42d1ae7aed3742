"""The fault record, in which a kernel notes a bad value instead of asserting.

A record is int64 words that start at zero. The first four each hold the reversed position above 16 bits of
the value, so four atomic maxima agree on the first bad value with no lock. The fifth counts bad values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

PIECES = 4
PIECE_BITS = 16
LAST_POSITION = 2**47 - 1
WORDS = 6  # One spare keeps every record in a table aligned to 16 bytes.
PIECE_MASK = (1 << PIECE_BITS) - 1


class Fault(NamedTuple):
    """The first bad value of one call, by flat position, and how many there were."""

    position: int
    value: int
    total: int

    def as_float(self) -> float:
        """The value, where a kernel recorded the bits of a float64."""
        return float(np.int64(self.value).view(np.float64))

    def index_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(int(index) for index in np.unravel_index(self.position, tuple(shape)))


def decode(words: Sequence[int]) -> Fault | None:
    if words[PIECES] == 0:
        return None
    bits = sum((words[piece] & PIECE_MASK) << (piece * PIECE_BITS) for piece in range(PIECES))
    value = bits - (1 << 64) if bits >> 63 else bits
    return Fault(LAST_POSITION - (words[0] >> PIECE_BITS), value, words[PIECES])


def record_fault(record: torch.Tensor, bad: np.ndarray, values: np.ndarray, start: int = 0) -> None:
    """Note the first of the integer `values` where `bad` holds, counting from `start`. For CPU kernels."""
    if total := np.count_nonzero(bad):
        position = int(bad.argmax())
        value = int(values.flat[position])
        rank = (LAST_POSITION - start - position) << PIECE_BITS
        pieces = [rank | ((value >> (piece * PIECE_BITS)) & PIECE_MASK) for piece in range(PIECES)]
        record.numpy()[: PIECES + 1] = [*pieces, total]
