"""What every pass of a batch normalization is given, and the layout in which it reads it."""

from typing import NamedTuple

import torch
from torch import Tensor

ACTIVATIONS = ("relu", "relu6", "hardswish", "silu")


class Layer(NamedTuple):
    values: Tensor
    weight: Tensor | None
    bias: Tensor | None
    statistics: Tensor  # Each channel's mean, inverse deviation and number of values.
    gate: Tensor | None
    samples: Tensor | None  # How many are not padding.
    activation: str | None


def as_rows(values: Tensor) -> Tensor:
    """The same `(N, C, ...)` tensor, as dense rows of channels in memory."""
    if values.ndim == 4:
        return values.contiguous(memory_format=torch.channels_last)
    return values.contiguous() if values.ndim == 2 else values.movedim(1, -1).contiguous().movedim(-1, 1)


def empty_rows(like: Tensor) -> Tensor:
    if like.ndim in (2, 4):
        layout = torch.channels_last if like.ndim == 4 else torch.contiguous_format
        return torch.empty_like(like, memory_format=layout)
    return torch.empty_permuted(
        like.shape, (0, *range(2, like.ndim), 1), dtype=like.dtype, device=like.device
    )
