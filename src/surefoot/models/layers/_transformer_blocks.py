"""The blocks of timm's usual transformers, with one kernel for all that lies between two layers."""

from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot._runtime.internals import embed_positions
from surefoot.ops._layer_norm import add_layer_norm


def can_be_fused(body: Any) -> bool:
    """Types must match exactly, since a subclass may join its layers in any way."""
    from timm.layers import LayerNorm
    from timm.models import eva, vision_transformer

    block = {vision_transformer.VisionTransformer: vision_transformer.Block, eva.Eva: eva.EvaBlock}.get(
        type(body)
    )
    if not block or getattr(body, "rope_mixed", False) or any(type(one) is not block for one in body.blocks):
        return False
    norms = [body.norm, *(norm for one in body.blocks for norm in (one.norm1, one.norm2))]
    return all(type(norm) in (LayerNorm, nn.LayerNorm) and norm.bias is not None for norm in norms)


def fused_levels(body: Any, images: Tensor, taken: Container[int]) -> list[Tensor]:
    """The patches' `(N, L, C)` tokens after the blocks in `taken`, normalised."""
    patches = body.patch_embed(images)
    embedded = embed_positions(body, patches)
    tokens, rope = embedded if isinstance(embedded, tuple) else (embedded, None)
    # Under autocast the tokens stay in float32, and each layer gets its input in half precision.
    tokens, ones = body.norm_pre(tokens).to(body.norm.weight.dtype), torch.ones_like(body.norm.weight)
    branch, scale, levels = torch.zeros_like(tokens, dtype=patches.dtype), ones, []

    def joined(norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
        return add_layer_norm(tokens, branch, scale, norm.weight, norm.bias, norm.eps)

    for depth, block in enumerate(body.blocks):
        tokens, normed = joined(block.norm1)
        branch, scale = block.drop_path1(_attended(block.attn, normed, rope)), _scale(block, 1, ones)
        tokens, normed = joined(block.norm2)
        branch, scale = block.drop_path2(block.mlp(normed)), _scale(block, 2, ones)
        if depth in taken:
            levels.append(joined(body.norm)[1][:, body.num_prefix_tokens :])
    return levels


def _scale(block: Any, number: int, ones: Tensor) -> Tensor:
    scale = getattr(getattr(block, f"ls{number}", None), "gamma", getattr(block, f"gamma_{number}", None))
    return ones if scale is None else scale


def _attended(layer: Any, x: Tensor, rope: Tensor | None) -> Tensor:
    if rope is not None:
        return layer(x, rope=rope)
    if type(layer).__name__ != "Attention" or getattr(layer, "gate", None) is not None:
        return layer(x)
    # timm's way of splitting these costs backward two slow copies.
    q, k, v = (one.unflatten(2, (layer.num_heads, -1)).transpose(1, 2) for one in layer.qkv(x).chunk(3, 2))
    mixed = F.scaled_dot_product_attention(layer.q_norm(q), layer.k_norm(k), v)
    return layer.proj(layer.norm(mixed.transpose(1, 2).flatten(2)))
