"""Weighted sums of bilinear samples of feature maps, by RoIAlign's rule at the borders, in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class Axis(NamedTuple):
    """For `S` samples: the `(S, 2)` cells to either side, their weights, and whether a sample counts."""

    cells: Tensor
    weights: Tensor
    counts: Tensor


def neighbours(places: Tensor, size: int) -> Axis:
    """A place up to one cell outside takes the border's value. One further out, or NaN, gives 0."""
    counts = (places >= -1) & (places <= size)
    places = torch.where(counts, places, 0).clamp_(0, size - 1)
    low = places.floor()
    past = places - low
    cells = torch.stack([low, (low + 1).clamp_(max=size - 1)], 1).long()
    return Axis(cells, torch.stack([1 - past, past], 1), counts)


class Sums:
    """Sum `i` adds the samples from `starts[i]` up to the next start. The samples are never stored."""

    def __init__(self, shape: Sequence[int], images: Tensor, y: Axis, x: Axis, starts: Tensor) -> None:
        self._shape, (_, _, height, width) = shape, shape
        rows = (images[:, None] * height + y.cells) * width
        self._cells = (rows[:, :, None] + x.cells[:, None]).flatten()
        across = x.weights * (y.counts & x.counts)[:, None]
        self._weights, self._starts = (y.weights[:, :, None] * across[:, None]).flatten(), 4 * starts

    def of(self, maps: Tensor) -> Tensor:
        """`(sums, C)`, from `(N, C, H, W)` maps."""
        table = maps.permute(0, 2, 3, 1).to(self._weights.dtype, memory_format=torch.contiguous_format)
        return self._of_table(table.reshape(-1, maps.shape[1]))

    def spread(self, incoming: Tensor) -> Tensor:
        """The gradient of the maps, from that of the sums."""
        images, channels, height, width = self._shape
        with torch.enable_grad():
            table = self._weights.new_zeros(images * height * width, channels, requires_grad=True)
            (gradient,) = torch.autograd.grad(self._of_table(table), table, incoming.to(table.dtype))
        return gradient.view(images, height, width, channels).permute(0, 3, 1, 2)

    def _of_table(self, table: Tensor) -> Tensor:
        return embedding_bag(self._cells, table, self._starts, mode="sum", per_sample_weights=self._weights)
