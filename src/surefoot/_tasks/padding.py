"""Stacking samples of different lengths into one of a few shapes, since each shape costs a CUDA graph."""

from collections.abc import Sequence

import numpy as np
import torch


def padded(parts: Sequence[np.ndarray], least_rows: int, fill: float) -> torch.Tensor:
    """`(len(parts), rows, ...)`, where `rows` is `least_rows`, doubled until every part fits."""
    rows = max(least_rows, 1)
    while rows < max(map(len, parts)):
        rows *= 2
    stack = np.full((len(parts), rows, *parts[0].shape[1:]), fill, parts[0].dtype)
    for slot, part in zip(stack, parts, strict=True):
        slot[: len(part)] = part
    return torch.from_numpy(stack)
