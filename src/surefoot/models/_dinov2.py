"""DINOv2 checkpoints in transformers' format, under timm's names."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from surefoot.errors import InputError

_SIZES = {384: "small", 768: "base", 1024: "large", 1536: "giant"}
_RENAMED = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    "weights_in": "fc1",
    "weights_out": "fc2",
}


def is_from_transformers(weights: Mapping[str, Tensor]) -> bool:
    return any(key.endswith("encoder.layer.0.layer_scale1.lambda1") for key in weights)


def from_transformers(weights: Mapping[str, Tensor], source: str) -> tuple[dict[str, Tensor], str]:
    """The tensors, and the architecture that they are for."""
    renamed = {}
    for key, tensor in weights.items():
        key = re.sub(r"^dinov2(_with_registers)?\.", "", key)
        for old, new in _RENAMED.items():
            key = re.sub(old, new, key)
        if not key.startswith(("classifier.", "mask_token")):
            renamed[key] = tensor
    try:
        size = _SIZES[renamed["cls_token"].shape[-1]]
        for key in [key for key in renamed if ".query." in key]:
            parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
            renamed[key.replace("query", "qkv")] = torch.cat(parts)
        if has_registers := "reg_token" in renamed:  # With them, timm gives only the patches a position.
            own, renamed["pos_embed"] = renamed["pos_embed"].tensor_split([1], dim=1)
            renamed["cls_token"] = renamed["cls_token"] + own
    except KeyError as error:
        hint = "Give the complete weights of its small, base, large or giant model."
        raise InputError("is not one of DINOv2's", source=source, argument="pretrained", hint=hint) from error
    return renamed, f"vit_{size}_patch14{'_reg4' * has_registers}_dinov2"
