"""Choosing a backbone and filling it with pretrained weights."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from surefoot.errors import _unknown_name
from surefoot.models._pretrained import hub_architecture, misfit_error, misfits, read_weights

if TYPE_CHECKING:
    from surefoot.models._segmentation.mobilenet import DilatedMobileNet
    from surefoot.models._segmentation.resnet import DilatedResNet

Backbone: TypeAlias = "DilatedResNet | DilatedMobileNet"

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
    if faults := misfits(weights, backbone.state_dict()):
        raise misfit_error(source, name, faults, _misfit_hint(weights, choices))
    backbone.load_state_dict(backbone.state_dict() | weights)
    return name, backbone


def _build(name: str) -> Backbone:
    from surefoot.models._segmentation.mobilenet import DilatedMobileNet
    from surefoot.models._segmentation.resnet import DilatedResNet

    return DilatedResNet(name) if name.startswith("resnet") else DilatedMobileNet(name)


def _outline(name: str) -> dict[str, Tensor]:
    with torch.device("meta"):
        return _build(name).state_dict()


def _nearest(weights: Mapping[str, Tensor], choices: Sequence[str]) -> str:
    return min(choices, key=lambda name: len(misfits(weights, _outline(name))))


def _misfit_hint(weights: Mapping[str, Tensor], choices: Sequence[str]) -> str:
    nearest = _nearest(weights, choices)
    if misfits(weights, _outline(nearest)):
        return f"Pass the complete weights of one of these, with timm's tensor names: {', '.join(choices)}."
    return f"They are for {nearest}: set backbone={nearest!r}, or leave backbone out."
