"""1.1's helpers for loaders. They have the names of 1.4's, in other modules and with other arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.compat._torchsparse.batches import collated, distinct, joined, numbered
from surefoot.compat._torchsparse.tensors import SparseTensor, make_ntuple

# Well-known programs get np, torch and SparseTensor from a star import of this module.
__all__ = [
    "SparseTensor",
    "make_ntuple",
    "np",
    "sparse_collate",
    "sparse_collate_fn",
    "sparse_collate_tensors",
    "sparse_quantize",
    "torch",
]


def sparse_quantize(
    coords: Any, feats: Any = None, labels: Any = None, ignore_label: int = 255, return_index: bool = False,
    return_invs: bool = False, hash_type: str = "ravel", quantization_size: Any = 1,
) -> Any:  # fmt: skip
    """A voxel with more than one point gets `ignore_label`."""
    cells = np.floor(np.asarray(coords) / np.asarray(quantization_size, np.float64))
    firsts, inverse = distinct(cells)
    results = [firsts]
    if not return_index and (feats is not None or labels is not None):
        results = [cells[firsts] - cells.min(0), *([] if feats is None else [feats[firsts]])]
    if labels is not None:
        results.append(labels[firsts])
        results[-1][np.bincount(inverse) > 1] = ignore_label
    if return_invs:
        results.append(inverse)
    return tuple(results) if len(results) > 1 else results[0]


def sparse_collate(
    coords: Sequence[Any], feats: Sequence[Any], labels: Sequence[Any] | None = None, is_double: bool = False,
    coord_float: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    return (
        numbered(coords).to(torch.float32 if coord_float else torch.int32),
        joined(feats).to(torch.float64 if is_double else torch.float32),
        *([] if labels is None else [joined(labels)]),
    )


def sparse_collate_tensors(sparse_tensors: Sequence[SparseTensor]) -> SparseTensor:
    coords, feats = sparse_collate([each.C for each in sparse_tensors], [each.F for each in sparse_tensors])
    return SparseTensor(feats, coords, sparse_tensors[0].stride)


def sparse_collate_fn(batch: Sequence[Any]) -> Any:
    if isinstance(batch[0], dict):
        return collated(batch, sparse_collate_tensors)
    return tuple(collated(field, sparse_collate_tensors) for field in zip(*batch, strict=True))
