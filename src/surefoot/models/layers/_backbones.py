"""timm's models as backbones: choosing one, filling it with pretrained weights, and freezing it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from os import PathLike
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot._runtime.arguments import bad_argument
from surefoot.errors import InputError, _unknown_name
from surefoot.models._pretrained import (
    hub_architecture,
    misfit_error,
    misfits,
    note_normalisation,
    read_checkpoint,
    updated_names,
    with_input_channels,
)
from surefoot.models.layers._freezing import Wiring, freeze_norms, parameters_behind

STRIDES = (4, 8, 16, 32)

# A file of weights for one of these needs no name. The first is the default.
_RECOGNISED = ("resnet50", "resnet18", "resnet34", "resnet101", "resnet152")
_DILATED = (
    *("resnet50c", "resnet18c", "resnet101c", "resnet18", "resnet50", "resnet101"),
    *("mobilenetv2_100", "tf_mobilenetv3_large_100", "mobilenetv3_large_100"),
)
# The layers that only classification uses, in timm's ResNets and MobileNets.
_CLASSIFIER = ("fc.", "classifier.", "conv_head.", "bn2.")
# How timm's transformers are told that images vary in size. Other models refuse these.
_ANY_SIZE: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)
_TRIAL_SIZE = (96, 128)


@torch.inference_mode(False)  # The trial run needs autograd.
def create_backbone(
    name: str | None = None,
    pretrained: str | PathLike | None = None,
    *,
    freeze: bool = False,
    dilated: bool = False,
    choices: Sequence[str] | None = None,
    in_channels: int = 3,
) -> Any:
    """A timm model, from `(N, in_channels, H, W)` images to a list of `(N, C, h, w)` maps, finest first.

    It gives four maps, at strides 4 to 32, and needs sides of at least 32. Its norms are `BatchNormAct`s,
    and only parameters that the maps depend on ask for a gradient.

    Args:
        name: One of `timm.list_models()`. By default the one that `pretrained` is for, or else ResNet-50.
        pretrained: A timm name, ``hf-hub:OWNER/NAME``, such a repository's folder, or a file of weights.
        freeze: Fix the batch norms, and the layers up to stride 4.
        dilated: Stay at stride 8, as mmsegmentation's ResNets and MobileNets do. There are only those.
        choices: The names to allow. The first is the default.
        in_channels: The images' bands. Unless 3, the pretrained first layer is adapted, and never frozen.

    Returns:
        A module in training mode, with the attributes `name`, and `channels` and `strides` for each map.
        With `pretrained`, it also has the weights' `pixel_mean` and `pixel_std`, for RGB values of 0 to 255.

    Raises:
        InputError: The name is unknown, the model gives no feature maps, or the weights do not fit.

    Example:
        >>> backbone = create_backbone("test_resnet")
        >>> backbone.channels, backbone.strides
        ([32, 48, 192, 96], [4, 8, 16, 32])
        >>> backbone(torch.randn(2, 3, 64, 96))[-1].shape
        torch.Size([2, 96, 2, 3])
    """
    if freeze and dilated:
        raise bad_argument("create_backbone", "freeze", freeze, "False for a dilated backbone")
    check_channels("create_backbone", in_channels)
    candidates = choices or (_DILATED if dilated else _RECOGNISED)

    def check(each: str | None, source: str | None) -> None:
        if each is not None and (choices or dilated) and each not in candidates:
            raise _unknown_name("backbone", each, candidates, source)
        if each is not None:
            check_name(each, dilated)

    for each in (name, *(choices or ())):
        check(each, None)
    if pretrained is None:
        return _build(name or candidates[0], dilated, freeze, in_channels)

    check(hub_architecture(pretrained), str(pretrained))  # before a download
    checkpoint = read_checkpoint(pretrained)
    check(checkpoint.architecture, str(pretrained))
    weights = checkpoint.weights
    name = name or checkpoint.architecture or _nearest(weights, candidates, dilated)[0]
    backbone = _build(name, dilated, freeze, in_channels)
    body = backbone if dilated else backbone.body
    own = body.state_dict()
    kept = with_input_channels(_without_classifier(weights, own, dilated), own, in_channels)
    if misfits(kept, own) and not dilated:
        import timm

        with torch.device("meta"):
            classifier = timm.create_model(name)
        kept = _without_classifier(updated_names(weights, classifier), own, dilated)
        kept = with_input_channels(kept, own, in_channels)
    if faults := misfits(kept, own):
        nearest, fits = _nearest(weights, candidates, dilated)
        if fits:
            hint = f"They are for {nearest}: set backbone={nearest!r}, or leave backbone out."
        elif choices or dilated:
            names = ", ".join(candidates)
            hint = f"Pass the complete weights of one of these, with timm's tensor names: {names}."
        else:
            hint = "Set backbone to the timm model that they are for, and keep timm's tensor names."
        raise misfit_error(str(pretrained), name, faults, hint)
    body.load_state_dict(own | kept)
    note_normalisation(backbone, checkpoint)
    return backbone


def check_channels(source: str, in_channels: int) -> None:
    if isinstance(in_channels, bool) or not isinstance(in_channels, int) or in_channels < 1:
        raise bad_argument(source, "in_channels", in_channels, "a whole number of at least 1")


class PyramidBackbone(nn.Module):
    """Takes the stage nearest to each of `STRIDES`, and resizes it if it is not quite that."""

    def __init__(self, name: str, body: Any) -> None:
        super().__init__()
        self.name, self.body, self.strides = name, body, list(STRIDES)
        strides, channels = body.feature_info.reduction(), body.feature_info.channels()
        self._stages = [*(_nearest_stage(strides, stride) for stride in STRIDES[:-1]), len(strides) - 1]
        self._channels_last = getattr(body, "output_fmt", None) == "NHWC"
        self.channels = [channels[stage] for stage in self._stages]
        self.has_fine_stage = strides[self._stages[0]] <= STRIDES[0]

    def forward(self, images: Tensor) -> list[Tensor]:
        stages, results = self.levels(images), []
        for stage, stride in zip(self._stages, STRIDES, strict=True):
            maps = stages[stage]
            size = (images.shape[2] // stride, images.shape[3] // stride)
            results.append(maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear"))
        return results

    def levels(self, images: Tensor) -> list[Tensor]:
        """Every stage at its own size, as `(N, C, h, w)`."""
        return [maps.permute(0, 3, 1, 2) if self._channels_last else maps for maps in self.body(images)]


def _nearest_stage(strides: list[int], wanted: int) -> int:
    """Of equals, the deepest."""
    return min(reversed(range(len(strides))), key=lambda stage: abs(math.log2(strides[stage] / wanted)))


def check_name(name: str, dilated: bool = False) -> None:
    import timm

    if name in (known := _DILATED if dilated else timm.list_models()):
        return
    if dilated:
        raise _unknown_name("backbone", name, known)
    allowed = "a name in timm.list_models()"
    if timm.is_model(name):
        hint = "That names weights: pass it as pretrained."
    else:
        nearest = get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {nearest[0]!r}? Choose {allowed}." if nearest else f"Choose {allowed}."
    raise InputError(
        f"unknown backbone {name!r}", argument="backbone", value=name, allowed=allowed, hint=hint
    )


def _build(name: str, dilated: bool, freeze: bool, in_channels: int) -> Any:
    from surefoot.models.layers._fusing import fuse_norms

    if dilated:
        return _body(name, dilated, in_channels)
    try:
        backbone = PyramidBackbone(name, _body(name, dilated, in_channels)).eval()
        with torch.enable_grad():
            wiring = Wiring(backbone, torch.zeros(1, in_channels, *_TRIAL_SIZE))
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        hint = "Choose one that does, such as a ResNet, ConvNeXt, EfficientNet, Swin or ViT."
        problem = f"timm's {name} gives no feature maps for images of any size ({error})"
        raise InputError(problem, argument="backbone", value=name, hint=hint) from error

    # DDP expects a gradient for every parameter that asks for one.
    trained = parameters_behind(wiring.outputs)
    if freeze and backbone.has_fine_stage:
        # What a first layer has learnt from red, green and blue is only a start for other bands.
        first = wiring.first_weights if in_channels != 3 else set()
        trained -= parameters_behind(wiring.outputs[:1]) - first
    for parameter in backbone.parameters():
        parameter.requires_grad_(parameter in trained)
    if freeze:
        freeze_norms(backbone, wiring.conv_before)
    fuse_norms(backbone)
    return backbone.train()


def _body(name: str, dilated: bool, in_channels: int = 3) -> nn.Module:
    """The module that holds timm's tensors."""
    import timm

    if dilated:
        from surefoot.models.layers._dilated import DilatedMobileNet, DilatedResNet

        return (DilatedResNet if name.startswith("resnet") else DilatedMobileNet)(name, in_channels)
    for options in _ANY_SIZE:
        with suppress(TypeError):
            return timm.create_model(name, features_only=True, in_chans=in_channels, **options)
    return timm.create_model(name, features_only=True, in_chans=in_channels)


def _nearest(weights: Mapping[str, Tensor], candidates: Sequence[str], dilated: bool) -> tuple[str, bool]:
    """The first candidate with the fewest misfits, and whether it has none."""
    counts = {}
    for name in candidates:
        with torch.device("meta"):
            own = _body(name, dilated).state_dict()
        counts[name] = len(
            misfits(with_input_channels(_without_classifier(weights, own, dilated), own, 3), own)
        )
        if not counts[name]:
            return name, True
    return min(counts, key=counts.__getitem__), False


def _without_classifier(
    weights: Mapping[str, Tensor], own: Mapping[str, Tensor], dilated: bool
) -> dict[str, Tensor]:
    """A classifier's tensors under the names in `own`, less those of the parts that a backbone lacks."""
    if dilated:
        return {key: tensor for key, tensor in weights.items() if not key.startswith(_CLASSIFIER)}
    # timm's feature extractors put `model.` before a name, or turn its first dot into an underscore.
    plain = {key.removeprefix("model.").replace(".", "_"): key for key in own}
    parts = tuple({key.removeprefix("model.").partition(".")[0] + "_" for key in own})
    spelt = ((key.replace(".", "_"), key, tensor) for key, tensor in weights.items())
    return {plain.get(flat, key): tensor for flat, key, tensor in spelt if f"{flat}_".startswith(parts)}
