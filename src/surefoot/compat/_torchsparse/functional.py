"""`torchsparse.nn.functional`, with the steps from points to voxels and back.

An index of -1 is a lookup's miss, and takes no part. One past the end is an error.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype
from surefoot.compat._torchsparse.columns import refuse_batch_first
from surefoot.compat._torchsparse.convolution import conv3d
from surefoot.compat._torchsparse.hashes import sphash, sphashquery
from surefoot.compat._torchsparse.offsets import fapply
from surefoot.compat._torchsparse.tensors import SparseTensor
from surefoot.errors import InputError

__all__ = [
    "calc_ti_weights",
    "conv3d",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "spcount",
    "spdevoxelize",
    "sphash",
    "sphashquery",
    "spvoxelize",
]


def spcount(coords: Tensor, num: int) -> Tensor:
    rows = _rows("spcount", coords, num)
    ones = torch.ones_like(rows, dtype=torch.int32)
    return ones.new_zeros(num + 1).index_add_(0, rows, ones)[:num]


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """Each voxel's mean. `coords` holds the points' voxels."""
    values = feats.to(arithmetic_dtype(feats))
    sums = values.new_zeros(len(counts) + 1, values.shape[1]).index_add(
        0, _rows("spvoxelize", coords, len(counts)), values
    )
    return (sums[:-1] / counts.clamp(min=1)[:, None]).to(feats.dtype)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """Each point's weighted sum of voxels. `coords` and `weights` are `(N, 8)`."""
    table = F.pad(feats.to(arithmetic_dtype(feats)), (0, 0, 0, 1))
    rows, shares = _rows("spdevoxelize", coords, len(feats)), weights.detach().to(table.dtype)
    return F.embedding_bag(rows, table, mode="sum", per_sample_weights=shares).to(feats.dtype)


@torch.no_grad()
def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """`(8, N)` trilinear weights, with z fastest, shared out among the corners that exist."""
    places = coords[:, :3].T.to(arithmetic_dtype(coords))
    upper = (places - (places / scale).floor() * scale) / scale
    x, y, z = torch.stack([1 - upper, upper], 1)
    weights = (x[:, None, None] * y[:, None] * z).flatten(0, 2).masked_fill_(idx_query == -1, 0)
    return weights / (weights.sum(0) + 1e-8)


def relu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    return fapply(input, F.relu, inplace)


def leaky_relu(input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True) -> SparseTensor:
    return fapply(input, F.leaky_relu, negative_slope, inplace)


def global_avg_pool(inputs: SparseTensor) -> Tensor:
    return _pooled(inputs, torch.mean)


def global_max_pool(inputs: SparseTensor) -> Tensor:
    return _pooled(inputs, torch.amax)


def samples(voxels: SparseTensor) -> list[Tensor]:
    """The rows of each sample."""
    if voxels.stride not in voxels.kmaps:  # Otherwise a convolution has looked.
        refuse_batch_first("SparseTensor", voxels.coords, voxels.stride)
    batch = voxels.coords[:, -1]
    return list(batch.argsort(stable=True).split(batch.bincount().tolist()))


def _pooled(voxels: SparseTensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    return torch.stack([reduce(voxels.feats[rows], 0) for rows in samples(voxels)])


def _rows(op: str, indices: Tensor, count: int) -> Tensor:
    """As int64, with `count` for a miss."""
    if indices.numel() and (most := int(indices.max())) >= count:
        position = tuple((indices == most).nonzero()[0].tolist())
        allowed = f"0..{count - 1}, and -1 for a miss"
        raise InputError(
            f"coords{list(position)} is {most}, but {count} voxels allow {allowed}",
            source=op,
            argument="coords",
            value=most,
            position=position,
            allowed=allowed,
            hint="Was it looked up among the voxels of another stride?",
        )
    return indices.long().masked_fill(indices < 0, count)
