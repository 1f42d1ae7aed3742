"""Where each output pixel of a bilinear resize falls in the source, in exact integers."""

from typing import NamedTuple

import numpy as np


class Axis(NamedTuple):
    """Output pixel `i` lies at `(step * i + offset) / unit` in the source.

    The floor of that is its *cell*, from -1 to `source - 1`: the gap after that source pixel.
    """

    source: int
    output: int
    step: int
    offset: int
    unit: int

    @classmethod
    def between(cls, source: int, output: int, align_corners: bool) -> "Axis":
        if not align_corners:
            return cls(source, output, 2 * source, source - output, 2 * output)
        if source == 1 or output == 1:
            return cls(source, output, 1, 0, output)  # Everything lies on the first pixel.
        return cls(source, output, source - 1, 0, output - 1)

    @property
    def widest_cell(self) -> int:
        """The most output pixels that one cell holds."""
        return min(-(-self.unit // self.step), self.output)

    def neighbours(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each output pixel: the source pixels before and after it, and the share of the one after."""
        cell, remainder = np.divmod(self.step * np.arange(self.output) + self.offset, max(self.unit, 1))
        before, after = np.maximum(cell, 0), np.minimum(cell + 1, self.source - 1)
        return before, after, np.where(before == after, 0, remainder / max(self.unit, 1)).astype(dtype)
