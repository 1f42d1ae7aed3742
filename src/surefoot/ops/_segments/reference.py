"""The definitions of the segment operators."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "min": torch.amin,
    "max": torch.amax,
}


def segment_reduce(values: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    rows = [
        (_REDUCTIONS[reduce] if len(segment) else torch.sum)(segment, 0, keepdim=True)
        for segment in _segments(values, indptr)
    ]
    return torch.cat([values[:0].double(), *rows])


def segment_softmax(values: Tensor, indptr: Tensor) -> Tensor:
    return torch.cat([values[:0].double(), *(segment.softmax(0) for segment in _segments(values, indptr))])


def _segments(values: Tensor, indptr: Tensor) -> list[Tensor]:
    return [values[start:stop].double() for start, stop in pairwise(indptr.tolist())]
