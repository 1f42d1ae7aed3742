"""torchsparse's hash of coordinates, bit for bit, and an exact search among hashes."""

import torch
from torch import Tensor

from surefoot._runtime.arguments import check_devices, check_tensor

_FNV_BASIS, _FNV_PRIME = 14695981039346656037 - 2**64, 1099511628211
_BITS = 60


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """`(N,)`, or `(K, N)` with offsets: FNV-1a over the four words, folded to 60 bits."""
    check_tensor("sphash", "coords", coords, ("N", 4), (torch.int32,))
    words = list(coords.T)
    if offsets is not None:
        check_tensor("sphash", "offsets", offsets, ("K", 3), (torch.int32,))
        check_devices("sphash", coords=coords, offsets=offsets)
        words[:3] = coords.T[:3, None] + offsets.T[:, :, None]
    hashes = torch.full_like(words[0], _FNV_BASIS, dtype=torch.int64, memory_format=torch.contiguous_format)
    for word in words:
        hashes.bitwise_xor_(word.long() & 0xFFFFFFFF).mul_(_FNV_PRIME)
    return ((hashes >> _BITS) & 0xF) ^ (hashes & (2**_BITS - 1))


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """The first place of each query in `references`, or -1."""
    check_tensor("sphashquery", "references", references, ("N",), (torch.int64,))
    check_devices("sphashquery", queries=queries, references=references)
    if len(references) == 0:
        return torch.full_like(queries, -1)
    ordered, places = references.sort(stable=True)
    nearest = torch.searchsorted(ordered, queries.contiguous()).clamp_(max=len(ordered) - 1)
    return places[nearest].masked_fill_(ordered[nearest] != queries, -1)
