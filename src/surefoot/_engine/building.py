"""Building a run's model: afresh, from a run that is fine-tuned, or from what a run stored."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from surefoot._engine.run_folder import load_weights, weights_in
from surefoot._engine.settings import Settings
from surefoot._engine.task import Fit
from surefoot._engine.terminal import Terminal
from surefoot._engine.user_code import blaming
from surefoot._engine.world import World
from surefoot._files import user_path
from surefoot._stored import Stored, is_stored
from surefoot.data._classes import class_key
from surefoot.errors import InputError
from surefoot.models import DatasetStatistics
from surefoot.models._pretrained import misfit_error, misfits
from surefoot.models._spec import ModelSpec, build_model
from surefoot.nn import SyncBatchNorm

_OPTIONAL_LAYERS = "auxiliary_heads."
_NORMS = (SyncBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class ModuleSpec(ModelSpec):
    """For a model that was given as an nn.Module. No name can rebuild it, and it is used as it is."""

    @classmethod
    def of(cls, module: nn.Module, task: str) -> "ModuleSpec":
        return cls(type(module).__name__, lambda _: module, task)


def starting_run(settings: Settings, spec: ModelSpec, terminal: Terminal) -> Stored | None:
    """The run to fine-tune. None if `pretrained` names nothing, or a backbone's weights."""
    if not (pretrained := settings.pretrained):
        return None
    path = user_path(pretrained)
    if "pretrained" in spec.options and not (path.is_dir() or is_stored(path)):
        return None
    if not path.exists():
        hint = f"{spec.name} has no backbone to download: give the folder of one of its runs."
        raise InputError("does not exist", source=pretrained, argument="pretrained", hint=hint)
    start = load_weights(path, terminal.warn)
    if (other := start.header["model"]) != spec.name:
        hint = f"Train {other}, or start from a run of {spec.name}."
        raise InputError(
            f"holds {other}, not {spec.name}", source=pretrained, argument="pretrained", hint=hint
        )
    return start


def new_model(
    spec: ModelSpec,
    fit: Fit,
    classes: Sequence[str],
    resumed: Stored | None,
    start: Stored | None,
    terminal: Terminal,
) -> Any:
    settings = fit.settings
    asked = {name: value for name, value in fit.options.items() if name in spec.options} | dict(
        settings.model
    )
    for_fit = {
        name: asked.pop(name) for name in spec.options if name in asked and name not in spec.build_options
    }
    same_classes = bool(start and [*map(class_key, classes)] == [*map(class_key, start.header["classes"])])
    inherited = dict(start.header["options"]) if start else {}
    for name in inherited.keys() & set(spec.architecture):
        if repr(_as_lists(asked.get(name, inherited[name]))) != repr(inherited[name]):
            terminal.warn(f"{name} stays {inherited[name]}, as in the run that is being fine-tuned")
        asked[name] = inherited[name]
    if resumed is None and spec.fit:
        statistics = DatasetStatistics(
            tuple(classes), **fit.statistics, inherited=inherited, same_classes=same_classes
        )
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            asked = dict(spec.fit(asked, statistics, **for_fit))
        for warning in caught:
            terminal.warn(str(warning.message))
    if resumed is None and not start and settings.pretrained:
        asked["pretrained"] = settings.pretrained
    torch.manual_seed(settings.seed)
    model = _build(
        spec, len(classes), {**inherited, **(resumed.header["options"] if resumed else {}), **asked}
    )
    if start:
        _start_from(start, model, spec, same_classes, terminal)
    return model


def _as_lists(value: object) -> object:
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value


def _start_from(
    start: Stored, model: nn.Module, spec: ModelSpec, same_classes: bool, terminal: Terminal
) -> None:
    """Copy the weights. The layers that tell classes apart stay as they are unless the classes agree."""
    weights, own = weights_in(start, averaged=True), model.state_dict()
    fresh = {key for key in own.keys() ^ weights.keys() if key.startswith(_OPTIONAL_LAYERS)}
    if not same_classes:
        terminal.say(f"{start.path} has other classes, so the last layers start afresh.")
        if spec.class_layers:
            fresh |= {key for key in own if re.match(spec.class_layers, key)}
        else:
            fresh |= {key for key in own.keys() & weights.keys() if own[key].shape != weights[key].shape}
    given, wanted = ({key: each[key] for key in each if key not in fresh} for each in (weights, own))
    if faults := misfits(given, wanted):
        hint = "Leave out backbone and the model's other options: the run decides them."
        raise misfit_error(str(start.path), f"this {spec.name}", faults, hint)
    model.load_state_dict(own | given)


def stored_model(spec: ModelSpec, stored: Stored, changes: Mapping[str, Any]) -> Any:
    """Whatever the file says, no other file is opened and nothing is downloaded."""
    options = {name: value for name, value in stored.header["options"].items() if name != "pretrained"}
    return _build(spec, len(stored.header["classes"]), {**options, **changes})


def _build(spec: ModelSpec, classes: int, options: Mapping[str, Any]) -> nn.Module:
    if isinstance(spec, ModuleSpec):
        return spec.build(classes)
    if getattr(spec.build, "__module__", "").startswith("surefoot."):
        return build_model(spec, classes, options)
    with blaming(spec.name, f"It was being built with {classes} classes and the options {dict(options)}."):
        return build_model(spec, classes, options)


def placed(model: nn.Module, world: World) -> nn.Module:
    """Channels-last is for 2D convolutions, and torch refuses it for a model that also has 3D ones."""
    if any(value.ndim == 5 for value in model.state_dict().values() if isinstance(value, torch.Tensor)):
        return model.to(world.device)
    return model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def keep_statistics_fresh(model: nn.Module, steps: int) -> None:
    """Some models average batch norm over hundreds of steps, which in a short run is most of training."""
    for module in model.modules():
        if isinstance(module, _NORMS) and module.momentum:
            module.momentum = max(module.momentum, min(0.1, 50 / steps))


def is_built_in(model: nn.Module) -> bool:
    return type(model).__module__.startswith("surefoot.")


def backbone_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that the model names, or else those of its `backbone` or `encoder`."""
    if callable(listed := getattr(model, "backbone_parameters", None)):
        return set(listed())
    parts = (getattr(model, name, None) for name in ("backbone", "encoder"))
    return next((set(part.parameters()) for part in parts if isinstance(part, nn.Module)), set())


def model_fact(name: str, model: Any, pretrained: str | None) -> str:
    millions = sum(value.numel() for value in model.parameters()) / 1e6
    backbone = f" on {backbone}" if (backbone := is_built_in(model) and model.options.get("backbone")) else ""
    origin = pretrained or ("scratch" if is_built_in(model) else "its own initial weights")
    return f"{name}{backbone}, {millions:.2f} M parameters, from {origin}"
