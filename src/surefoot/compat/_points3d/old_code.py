"""What torch-points3d needs from a current torch, torch_geometric and NumPy."""

import sys
from typing import Any

import torch

from surefoot._guard.imports import when_imported
from surefoot.compat._openmmlab.mmcv1 import restore_numpy_aliases


class _Keys(list[str]):
    """`Data.keys` was a list, and is now a method. This is both."""

    def __call__(self) -> list[str]:
        return list(self)


def restore_old_names() -> None:
    restore_numpy_aliases()
    vars(torch)["symeig"] = _symeig
    when_imported("torch_geometric", _mend_geometric)


def _symeig(matrices: torch.Tensor, eigenvectors: bool = False, upper: bool = True) -> Any:
    return torch.linalg.eigh(matrices, "U" if upper else "L")


def _mend_geometric() -> None:
    geometric: Any = sys.modules["torch_geometric"]
    if callable(keys := geometric.data.Data.keys):
        geometric.data.Data.keys = property(lambda data: _Keys(keys(data)))
    if not hasattr(geometric.nn, "PointConv"):
        geometric.nn.PointConv = geometric.nn.PointNetConv
