"""timm's vision transformers as backbones, for images of any size."""

import math
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import InputError
from surefoot.models._pretrained import (
    hub_architecture,
    misfit_error,
    misfits,
    note_normalisation,
    read_checkpoint,
    updated_names,
    with_input_channels,
)
from surefoot.models.layers._backbones import check_name, in_tiles
from surefoot.models.layers._freezing import parameters_behind
from surefoot.models.layers._transformer_blocks import can_be_fused, fused_levels
from surefoot.nn import SyncBatchNorm

DEFAULT = "vit_small_patch14_dinov2"
LEVELS = 4

_CLASSIFIER = ("head.", "head_dist.", "fc_norm.", "attn_pool.")


@torch.inference_mode(False)  # The trial run needs autograd.
def create_transformer(
    name: str | None, pretrained: str | PathLike | None, in_channels: int
) -> "TransformerBackbone":
    for each in (name, None if pretrained is None else hub_architecture(pretrained)):
        if each is not None:
            check_name(each)
    if pretrained is None:
        return _build(name or DEFAULT, in_channels)
    checkpoint = read_checkpoint(pretrained)
    check_name(name := name or checkpoint.architecture or DEFAULT)
    backbone = _build(name, in_channels)
    own = backbone.body.state_dict()
    weights = updated_names(checkpoint.weights, backbone.body)
    kept = {key: value for key, value in weights.items() if key in own or not key.startswith(_CLASSIFIER)}
    kept = with_input_channels(kept, own, in_channels)
    if faults := misfits(kept, own):
        hint = "Set backbone to the timm model that they are for, and keep timm's tensor names."
        if checkpoint.architecture not in (None, name):
            hint = f"They are for {checkpoint.architecture}: leave backbone out."
        raise misfit_error(str(pretrained), name, faults, hint)
    backbone.body.load_state_dict(own | kept)
    note_normalisation(backbone, checkpoint)
    return backbone


class TransformerBackbone(nn.Module):
    """From images whose sides are multiples of `patch` to `(N, channels, H / patch, W / patch)`.

    The channels are those of `LEVELS` evenly spaced blocks, joined. A network that takes only one size sees
    the image in tiles of that size.
    """

    channels: int

    def __init__(self, name: str, body: Any) -> None:
        super().__init__()
        self.name, self.body, blocks = name, body, body.feature_info
        if len({(block["reduction"], block["num_chs"]) for block in blocks}) != 1:
            raise ValueError("its stages differ in size")
        self._taken = sorted({math.ceil(len(blocks) * (level + 1) / LEVELS) - 1 for level in range(LEVELS)})
        self.patch, stem = int(blocks[0]["reduction"]), getattr(body, "patch_embed", None)
        self._tile = body.patch_embed.img_size if getattr(stem, "strict_img_size", False) else None
        self._gives_maps = hasattr(body, "neck")  # as SAM's does
        self.is_fused = can_be_fused(body)

    def forward(self, images: Tensor) -> Tensor:
        return (in_tiles(self._joined, images, self._tile) if self._tile else self._joined(images))[0]

    def _joined(self, images: Tensor) -> list[Tensor]:
        if self.is_fused:
            levels = fused_levels(self.body, images, self._taken)
        else:
            form = "NCHW" if self._gives_maps else "NLC"
            levels = self.body.forward_intermediates(
                images, indices=self._taken, norm=True, output_fmt=form, intermediates_only=True
            )
        if self._gives_maps:
            return [torch.cat(levels, dim=1)]
        grid = (images.shape[2] // self.patch, images.shape[3] // self.patch)
        return [torch.cat(levels, dim=2).unflatten(1, grid).permute(0, 3, 1, 2)]


def _build(name: str, in_channels: int) -> TransformerBackbone:
    try:
        backbone = TransformerBackbone(name, _body(name, in_channels)).eval()
        with torch.enable_grad():
            output = backbone(torch.zeros(1, in_channels, 2 * backbone.patch, 3 * backbone.patch))
        backbone.channels = output.shape[1]
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        hint = "Choose one, such as DINOv2, DINOv3, DeiT, CLIP or EVA. Other backbones go in upernet."
        problem = f"timm's {name} is not a plain vision transformer ({error})"
        raise InputError(problem, argument="backbone", value=name, hint=hint) from error
    trained = parameters_behind([output])  # DDP expects a gradient for every parameter that asks for one.
    for parameter in backbone.parameters():
        parameter.requires_grad_(parameter in trained)
    SyncBatchNorm.convert_sync_batchnorm(backbone)
    return backbone.train()


def _body(name: str, in_channels: int) -> nn.Module:
    import timm

    body = None
    with suppress(TypeError):
        body = timm.create_model(name, num_classes=0, in_chans=in_channels, dynamic_img_size=True)
    body = body or timm.create_model(name, num_classes=0, in_chans=in_channels)
    for part in ("fc_norm", "attn_pool"):
        setattr(body, part, None)
    if type(rope := getattr(body, "rope", None)).__name__ == "RotaryEmbeddingDinoV3":
        body.rope = _Rotary(rope)
    return body


class _Rotary(nn.Module):
    """DINOv3's angles. timm makes them on the host and for one size, which no CUDA graph or export allows."""

    periods: Tensor

    def __init__(self, rope: Any) -> None:
        super().__init__()
        if (rope.normalize_coords, rope.grid_indexing, rope.grid_offset) != ("separate", "ij", 0):
            raise ValueError("its rotary embedding is not DINOv3's")
        self.register_buffer("periods", rope.periods, persistent=False)
        self._in_halves = rope.rotate_half

    def get_embed(self, shape: Sequence[int]) -> Tensor:
        centres = [(2 * torch.arange(side, device=self.periods.device) + 1) / side - 1 for side in shape]
        places = torch.stack(torch.meshgrid(centres, indexing="ij"), dim=-1).flatten(0, 1)
        angles = (2 * math.pi * places[:, :, None] / self.periods).flatten(1)
        angles = angles.tile(2) if self._in_halves else angles[:, :, None].expand(-1, -1, 2).flatten(1)
        return torch.cat([angles.sin(), angles.cos()], dim=1)
