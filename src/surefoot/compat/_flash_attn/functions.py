"""Attention over a batch `(B, N, heads, width)`, or over sequences packed as `(N, heads, width)`.

As in release 2.1 and later, a mask lines the last query up with the last key.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.arguments import bad_argument
from surefoot._runtime.internals import flash_attention

__version__ = "2.7.4"
__all__ = [
    "__version__",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False, return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if softcap or alibi_slopes is not None or return_attn_probs or block_table is not None:
        raise NotImplementedError(
            "Surefoot's flash_attn has no softcap, alibi_slopes, return_attn_probs or block_table. "
            "Install flash-attn."
        )
    if deterministic and q.is_cuda and not torch.are_deterministic_algorithms_enabled():
        hint = "Call torch.use_deterministic_algorithms(True), which torch's kernel follows."
        raise bad_argument("flash_attn", "deterministic", True, "False", hint)
    width, (left, right) = q.shape[-1], window_size
    scale, right = width**-0.5 if softmax_scale is None else softmax_scale, 0 if causal else right
    if not q.is_cuda:
        if cu_seqlens_q is None or cu_seqlens_k is None:
            return _on_cpu(q, k, v, dropout_p, scale, left, right)
        spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
        parts = [_on_cpu(q[a:b], k[c:d], v[c:d], dropout_p, scale, left, right) for (a, b), (c, d) in spans]
        return torch.cat(parts)
    if width % 8 or q.stride(-1) * k.stride(-1) * v.stride(-1) != 1:
        q, k, v = (F.pad(each, (0, -width % 8)).contiguous() for each in (q, k, v))
    output = flash_attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k), dropout_p, causal, False,
        scale=scale, window_size_left=left, window_size_right=right,
    )[0]  # fmt: skip
    return output[..., :width] if width % 8 else output


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *others: Any, **options: Any) -> Tensor:
    return flash_attn_varlen_func(q, *kv.unbind(1), *others, **options)  # type: ignore[arg-type]


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *others: Any, **options: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *others, **options)


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> Tensor:
    return flash_attn_varlen_func(q, k, v, None, None, q.shape[1], k.shape[1], *others, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *others: Any, **options: Any) -> Tensor:
    return flash_attn_func(q, *kv.unbind(2), *others, **options)


def flash_attn_qkvpacked_func(qkv: Tensor, *others: Any, **options: Any) -> Tensor:
    return flash_attn_func(*qkv.unbind(2), *others, **options)


def _on_cpu(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float, left: int, right: int) -> Tensor:
    mask, queries, keys = None, q.shape[-3], k.shape[-3]
    if left >= 0 or right >= 0:
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        mask = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    by_head = q.transpose(-3, -2).float(), k.transpose(-3, -2).float(), v.transpose(-3, -2).float()
    output = F.scaled_dot_product_attention(*by_head, mask, dropout, scale=scale, enable_gqa=True)
    return output.transpose(-3, -2).to(q.dtype).contiguous()
