"""The definitions, by Python's dictionaries."""

from collections.abc import Sequence

import torch
from torch import Tensor


def coord_lookup(queries: Tensor, coords: Tensor) -> Tensor:
    rows = {tuple(coord): row for row, coord in enumerate(coords.tolist())}
    return torch.tensor([rows.get(tuple(query), -1) for query in queries.tolist()], dtype=torch.int64)


def downsample_coords(coords: Tensor, stride: int | Sequence[int]) -> tuple[Tensor, Tensor]:
    strides = (1, *(stride if isinstance(stride, Sequence) else [stride] * 3))
    rows: dict[tuple[int, ...], int] = {}
    parents = [
        rows.setdefault(tuple(value // step for value, step in zip(coord, strides, strict=True)), len(rows))
        for coord in coords.tolist()
    ]
    return torch.tensor(list(rows), dtype=torch.int32).view(-1, 4), torch.tensor(parents, dtype=torch.int64)
