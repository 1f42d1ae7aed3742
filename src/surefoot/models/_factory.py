"""From a model's name to its constructor."""

from collections.abc import Callable
from inspect import signature
from numbers import Integral
from typing import Any

from torch import nn

from surefoot.errors import InputError, _unknown_name
from surefoot.models._pillars.detector import PointPillars
from surefoot.models._points.deepviewagg import DeepViewAgg
from surefoot.models._points.unet import SparseUNet
from surefoot.models._rotated.designs import OrientedRCNN, RotatedFasterRCNN
from surefoot.models._segmentation.bisenetv2 import BiSeNetV2
from surefoot.models._segmentation.depthwise import use_own_depthwise_kernel
from surefoot.models._segmentation.fast_scnn import FastSCNN
from surefoot.models._segmentation.icnet import ICNet
from surefoot.models._segmentation.lraspp import LRASPP
from surefoot.models._segmentation.pspnet import PSPNet
from surefoot.models._segmentation.segmenter import Segmenter

_TASKS: dict[str, dict[str, Callable[..., nn.Module]]] = {
    "segmentation": {
        "bisenetv2": BiSeNetV2,
        "fast_scnn": FastSCNN,
        "icnet": ICNet,
        "lraspp": LRASPP,
        "pspnet": PSPNet,
    },
    "rotated": {"oriented_rcnn": OrientedRCNN, "rotated_faster_rcnn": RotatedFasterRCNN},
    "lidar": {"pointpillars": PointPillars},
    "points": {"deepviewagg": DeepViewAgg, "sparse_unet": SparseUNet},
}
_MODELS = {name: build for models in _TASKS.values() for name, build in models.items()}
_BUILT_IN = frozenset(_MODELS)


def list_models(task: str | None = None) -> list[str]:
    """The names that `create_model` takes, sorted: all, or those of one task, such as "segmentation"."""
    if task is not None and task not in _TASKS:
        raise _unknown_name("task", str(task), _TASKS)
    return sorted(_MODELS if task is None else _TASKS[task])


def add_segmenter(name: str, build: Callable[..., Segmenter]) -> None:
    """Let `create_model`, `surefoot.train` and `surefoot.load` use your own `Segmenter`, in this process.

    Args:
        name: Stored in its runs. Give it again before loading one.
        build: Takes the number of classes, then by keyword whatever it keeps in `options`.
    """
    if name in _BUILT_IN:
        raise InputError(
            f"{name!r} is one of Surefoot's models", argument="name", hint="Choose another name."
        )
    _TASKS["segmentation"][name] = _MODELS[name] = build


def create_model(name: str, num_classes: int, **options: Any) -> Any:
    """Build a model, in training mode.

    Args:
        name: One of `list_models()`.
        num_classes: How many classes it tells apart.
        **options: ``auxiliary=False`` leaves out a segmenter's training heads. Models on a timm
            backbone take ``backbone``, its name, and ``pretrained``, a timm hub name or a file of its
            weights. Each model's class lists the rest. An option that is ``None`` keeps its default.

    Raises:
        InputError: A name or option is unknown, or the pretrained weights do not fit.
    """
    if name not in _MODELS:
        raise _unknown_name("model", str(name), _MODELS)
    if isinstance(num_classes, bool) or not isinstance(num_classes, Integral) or num_classes < 1:
        raise InputError(
            f"num_classes must be a positive integer, not {num_classes!r}",
            source=name,
            argument="num_classes",
            value=num_classes,
            allowed="1 or more",
        )
    for option, value in options.items():
        _check_option(name, option, value)
    given = {option: value for option, value in options.items() if value is not None}
    model = _MODELS[name](int(num_classes), **given)
    use_own_depthwise_kernel(model)
    return model


def takes_backbone_weights(name: str) -> bool:
    return "pretrained" in _options_of(name)


def _options_of(name: str) -> dict[str, Any]:
    parameters = signature(_MODELS[name]).parameters.values()
    return {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}


def _check_option(name: str, option: str, value: object) -> None:
    types = _options_of(name)
    if option not in types:
        takers = [other for other in list_models() if option in _options_of(other)]
        if not takers:
            raise _unknown_name("option", option, types, source=name)
        if value is not None:
            same_task = next(models for models in _TASKS.values() if name in models)
            takers = [other for other in takers if other in same_task] or takers
            raise InputError(
                f"this model has no option {option!r}",
                source=name,
                argument=option,
                value=value,
                hint=f"Leave it out, or choose a model that has it: {', '.join(takers)}.",
            )
    elif value is not None and name in _BUILT_IN and not isinstance(value, types[option]):
        allowed = getattr(types[option], "__name__", str(types[option]))
        raise InputError(
            f"{option} must be of type {allowed}, not {value!r}",
            source=name,
            argument=option,
            value=value,
            allowed=allowed,
        )
