"""Choosing a backbone and filling it with pretrained weights."""

from collections.abc import Mapping, Sequence
from os import PathLike

import torch
from torch import Tensor

from surefoot.errors import InputError, _unknown_name
from surefoot.models._pretrained import hub_architecture, read_weights
from surefoot.models._segmentation.mobilenet import DilatedMobileNet
from surefoot.models._segmentation.resnet import DilatedResNet

Backbone = DilatedResNet | DilatedMobileNet

# The layers that only classification uses, in timm's ResNets and MobileNets.
_CLASSIFIER = ("fc.", "classifier.", "conv_head.", "bn2.")


def create_backbone(
    name: str | None, pretrained: str | PathLike | None, choices: Sequence[str]
) -> tuple[str, Backbone]:
    """A name and its backbone. The default is the one that the weights are for, or the first choice."""
    if name is not None and name not in choices:
        raise _unknown_name("backbone", name, choices)
    if pretrained is None:
        name = name or choices[0]
        return name, _build(name)

    source = str(pretrained)
    published = hub_architecture(pretrained)
    if published is not None and published not in choices:
        raise _unknown_name("backbone", published, choices, source=source)
    weights = {
        key: value for key, value in read_weights(pretrained).items() if not key.startswith(_CLASSIFIER)
    }
    name = name or published or _nearest(weights, choices)
    backbone = _build(name)
    if misfits := _misfits(weights, backbone):
        raise _misfit_error(source, name, misfits, weights, choices)
    backbone.load_state_dict(backbone.state_dict() | weights)
    return name, backbone


def _build(name: str) -> Backbone:
    return DilatedResNet(name) if name.startswith("resnet") else DilatedMobileNet(name)


def _outline(name: str) -> Backbone:
    with torch.device("meta"):
        return _build(name)


def _nearest(weights: Mapping[str, Tensor], choices: Sequence[str]) -> str:
    return min(choices, key=lambda name: len(_misfits(weights, _outline(name))))


def _misfits(weights: Mapping[str, Tensor], backbone: Backbone) -> dict[str, str]:
    """What is wrong with each tensor that stops a complete load."""
    wanted = backbone.state_dict()
    misfits = {}
    for key, tensor in wanted.items():
        if key not in weights:
            if not key.endswith(
                "num_batches_tracked"
            ):  # Older files lack this counter, and nothing reads it.
                misfits[key] = "is missing"
        elif weights[key].shape != tensor.shape:
            misfits[key] = f"has shape {tuple(weights[key].shape)} instead of {tuple(tensor.shape)}"
    return misfits | {key: "has no place in it" for key in weights if key not in wanted}


def _misfit_error(
    source: str, name: str, misfits: Mapping[str, str], weights: Mapping[str, Tensor], choices: Sequence[str]
) -> InputError:
    nearest = _nearest(weights, choices)
    if _misfits(weights, _outline(nearest)):
        hint = f"Pass the complete weights of one of these, with timm's tensor names: {', '.join(choices)}."
    else:
        hint = f"They are for {nearest}: set backbone={nearest!r}, or leave backbone out."
    key, fault = next(iter(misfits.items()))
    others = f", and {len(misfits) - 1} more tensors do not fit" if len(misfits) > 1 else ""
    return InputError(
        f"these weights do not fit {name}: {key!r} {fault}{others}",
        source=source,
        argument="pretrained",
        value=key,
        hint=hint,
    )
