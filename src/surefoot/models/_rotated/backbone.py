"""Any timm model as a source of four maps, at strides 4 to 32."""

import math
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from os import PathLike
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.errors import InputError
from surefoot.models._pretrained import hub_architecture, misfit_error, misfits, read_weights
from surefoot.models._rotated.freezing import freeze_norms
from surefoot.models._rotated.pyramid import BACKBONE_STRIDES
from surefoot.models._rotated.wiring import Wiring, parameters_behind
from surefoot.nn import SyncBatchNorm

# A file of weights for one of these needs no name. The first is the default.
_RECOGNISED = ("resnet50", "resnet18", "resnet34", "resnet101", "resnet152")
# How timm's transformers are told that images vary in size. Other models refuse these.
_ANY_SIZE: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)
_TRIAL_IMAGE = (1, 3, 96, 128)


class Backbone(nn.Module):
    """Takes the stage nearest to each stride, and resizes it if it is not quite that."""

    def __init__(self, name: str, body: Any) -> None:
        super().__init__()
        self.name, self.body = name, body
        strides, channels = body.feature_info.reduction(), body.feature_info.channels()
        self._stages = [_nearest_stage(strides, stride) for stride in BACKBONE_STRIDES[:-1]] + [
            len(strides) - 1
        ]
        self._channels_last = getattr(body, "output_fmt", None) == "NHWC"
        self.channels = [channels[stage] for stage in self._stages]
        self.has_fine_stage = strides[self._stages[0]] <= BACKBONE_STRIDES[0]

    def forward(self, images: Tensor) -> list[Tensor]:
        """The sides of `images` are multiples of the last stride."""
        stages, results = self.levels(images), []
        for stage, stride in zip(self._stages, BACKBONE_STRIDES, strict=True):
            maps = stages[stage]
            size = (images.shape[2] // stride, images.shape[3] // stride)
            results.append(maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear"))
        return results

    def levels(self, images: Tensor) -> list[Tensor]:
        """Every stage at its own size, as `(N, C, h, w)`."""
        return [maps.permute(0, 3, 1, 2) if self._channels_last else maps for maps in self.body(images)]


@torch.inference_mode(False)  # The trial run needs autograd.
def create_backbone(
    name: str | None, pretrained: str | PathLike | None, freeze: bool, default: str = _RECOGNISED[0]
) -> Backbone:
    published = None if pretrained is None else hub_architecture(pretrained)
    for each in (name, published):
        if each is not None:
            _check_name(each)
    weights = None if pretrained is None else read_weights(pretrained)
    name = name or published or (weights and _recognise(weights)) or default
    try:
        backbone = Backbone(name, _build(name)).eval()
        with torch.enable_grad():
            wiring = Wiring(backbone, torch.zeros(_TRIAL_IMAGE))
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        hint = "Choose one that does, such as a ResNet, ConvNeXt, EfficientNet, Swin or ViT."
        problem = f"timm's {name} gives no feature maps for images of any size ({error})"
        raise InputError(problem, argument="backbone", value=name, hint=hint) from error
    if weights is not None:
        _fill(backbone, weights, str(pretrained))

    # DDP expects a gradient for every parameter that asks for one.
    trained = parameters_behind(wiring.outputs)
    if freeze and backbone.has_fine_stage:
        trained -= parameters_behind(wiring.outputs[:1])
    for parameter in backbone.parameters():
        parameter.requires_grad_(parameter in trained)
    if freeze:
        freeze_norms(backbone, wiring.conv_before)
    else:
        SyncBatchNorm.convert_sync_batchnorm(backbone)
    return backbone.train()


def _check_name(name: str) -> None:
    import timm

    if name in (known := timm.list_models()):
        return
    allowed = "a name in timm.list_models()"
    if timm.is_model(name):
        hint = "That names weights: pass it as pretrained."
    else:
        nearest = get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {nearest[0]!r}? Choose {allowed}." if nearest else f"Choose {allowed}."
    raise InputError(
        f"unknown backbone {name!r}", argument="backbone", value=name, allowed=allowed, hint=hint
    )


def _build(name: str) -> nn.Module:
    import timm

    for options in _ANY_SIZE:
        with suppress(TypeError):
            return timm.create_model(name, features_only=True, **options)
    return timm.create_model(name, features_only=True)


def _nearest_stage(strides: list[int], wanted: int) -> int:
    """Of equals, the deepest."""
    return min(reversed(range(len(strides))), key=lambda stage: abs(math.log2(strides[stage] / wanted)))


def _recognise(weights: Mapping[str, Tensor]) -> str | None:
    with torch.device("meta"):
        outlines = ((name, _build(name).state_dict()) for name in _RECOGNISED)
        return next((name for name, own in outlines if not misfits(_renamed(weights, own), own)), None)


def _fill(backbone: Backbone, weights: Mapping[str, Tensor], source: str) -> None:
    own = backbone.body.state_dict()
    renamed = _renamed(weights, own)
    if faults := misfits(renamed, own):
        name = _recognise(weights)
        hint = (
            f"They are for {name}: set backbone={name!r}, or leave backbone out."
            if name
            else "Set backbone to the timm model that they are for, and keep timm's tensor names."
        )
        raise misfit_error(source, backbone.name, faults, hint)
    backbone.body.load_state_dict(own | renamed)


def _renamed(weights: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A classifier's tensors under the names in `own`, less those of the parts that it does not have.

    timm's feature extractors put `model.` before a name, or turn its first dot into an underscore.
    """
    plain = {key.removeprefix("model.").replace(".", "_"): key for key in own}
    parts = tuple({key.removeprefix("model.").partition(".")[0] + "_" for key in own})
    spelt = ((key.replace(".", "_"), key, tensor) for key, tensor in weights.items())
    return {plain.get(flat, key): tensor for flat, key, tensor in spelt if f"{flat}_".startswith(parts)}
