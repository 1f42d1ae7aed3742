"""Building a run's model: afresh, from a run that is fine-tuned, or from what a run stored."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from surefoot._engine.overrides import convert
from surefoot._engine.run_folder import load_weights, weights_in
from surefoot._engine.settings import Settings, option_type
from surefoot._engine.task import Fit
from surefoot._engine.terminal import Terminal
from surefoot._engine.user_code import blaming, unexpected
from surefoot._engine.world import World
from surefoot._files import user_path
from surefoot._stored import Stored, is_stored
from surefoot.data._classes import class_key
from surefoot.errors import InputError
from surefoot.models import DatasetStatistics
from surefoot.models._pretrained import is_checkpoint_folder, misfit_error, misfits, with_input_channels
from surefoot.models._spec import ModelSpec, build_model, is_built_in
from surefoot.nn import SyncBatchNorm

_OPTIONAL_LAYERS = ("auxiliary_heads.", "heading.")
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
    if "pretrained" in spec.options and (
        is_checkpoint_folder(path) or not (path.is_dir() or is_stored(path))
    ):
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
        culprit, expected = f"the fit of {spec.name}", "fit(options, statistics) returns a dict of options."
        with blaming(culprit, expected), _showing_warnings(terminal):
            asked = spec.fit(asked, statistics, **for_fit)
        if not isinstance(asked, dict):
            raise unexpected(culprit, asked, expected)
    if resumed is None and not start and settings.pretrained:
        asked["pretrained"] = settings.pretrained
    torch.manual_seed(settings.seed)
    stored = resumed or start
    with _showing_warnings(terminal):
        model = _build(spec, len(classes), (_options_in(stored, spec) if stored else {}) | asked)
    if start:
        _start_from(start, model, spec, same_classes, len(fit.description.get("mean", ())), terminal)
    return model


@contextmanager
def _showing_warnings(terminal: Terminal) -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    for warning in caught:
        terminal.warn(str(warning.message))


def normalisation(model: nn.Module, fit: Fit, earlier: Stored | None) -> dict[str, Any]:
    """For RGB images, the `mean` and `std` that the model's weights were trained with, unless they are set.

    Args:
        earlier: The run that is resumed or fine-tuned.
    """
    known: Mapping[str, Any] = {}
    if earlier:
        known = {} if earlier.header.get("bands") else earlier.header
    elif backbone := [one for one in model.modules() if is_built_in(one) and hasattr(one, "pixel_mean")]:
        known = {"mean": backbone[0].pixel_mean, "std": backbone[0].pixel_std}
    unset = (name for name in ("mean", "std") if not getattr(fit.settings, name, None))
    return {name: tuple(known[name]) for name in unset if len(known.get(name, ())) == 3}


def _as_lists(value: object) -> object:
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value


def _start_from(
    start: Stored, model: nn.Module, spec: ModelSpec, same_classes: bool, bands: int, terminal: Terminal
) -> None:
    """Copy the weights. The layers that tell classes apart stay as they are unless the classes agree."""
    weights, own = weights_in(start, averaged=True), model.state_dict()
    if bands and (before := len(start.header.get("mean", ()))) != bands:
        terminal.say(
            f"{start.path} has other bands, so the first layers are adapted from {before} to {bands}."
        )
        weights = with_input_channels(weights, own, bands)
    fresh = {key for key in own.keys() ^ weights.keys() if key.startswith(_OPTIONAL_LAYERS)}
    if not same_classes:
        if spec.class_layers:
            layers = {key for key in own if re.match(spec.class_layers, key)}
        else:
            layers = {key for key in own.keys() & weights.keys() if own[key].shape != weights[key].shape}
        outcome = "so the last layers start afresh" if layers else "but as many, so every layer is kept"
        terminal.say(f"{start.path} has other classes, {outcome}.")
        fresh |= layers
    given, wanted = ({key: each[key] for key in each if key not in fresh} for each in (weights, own))
    if faults := misfits(given, wanted):
        hint = "Leave out backbone and the model's other options: the run decides them."
        raise misfit_error(str(start.path), f"this {spec.name}", faults, hint)
    model.load_state_dict(own | given)


def stored_model(spec: ModelSpec, stored: Stored, changes: Mapping[str, Any]) -> Any:
    return _build(spec, len(stored.header["classes"]), {**_options_in(stored, spec), **changes})


def _options_in(stored: Stored, spec: ModelSpec) -> dict[str, Any]:
    """With the types that JSON lost. Whatever the file says, no other is opened and nothing is downloaded."""
    options = {name: value for name, value in stored.header["options"].items() if name != "pretrained"}
    for name, value in options.items():
        if isinstance(value, list | dict) and name in spec.options and option_type(spec, name) is not Any:
            with suppress(InputError):  # A default need not fit its own annotation.
                options[name] = convert(name, value, option_type(spec, name))
    is_switch = "pretrained" in spec.options and spec.options["pretrained"].default is True
    return options | ({"pretrained": False} if is_switch else {})


def _build(spec: ModelSpec, classes: int, options: Mapping[str, Any]) -> nn.Module:
    if isinstance(spec, ModuleSpec):
        return _storable(spec.build(classes), spec.name)
    if getattr(spec.build, "__module__", "").startswith("surefoot."):
        return build_model(spec, classes, options)
    with blaming(spec.name, f"It was being built with {classes} classes and the options {dict(options)}."):
        return _storable(build_model(spec, classes, options), spec.name)


def _storable(model: nn.Module, name: str) -> nn.Module:
    """Refuse a network whose weights a run could not keep under their plain names."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        hint = "Give its .module. For several GPUs, start the script with torchrun."
        raise InputError("is a wrapper around the network", source=name, hint=hint)
    if type(model).__name__ == "OptimizedModule":
        hint = "Give the network itself. To compile it, call network.compile(), which works in place."
        raise InputError("is torch.compile's wrapper around the network", source=name, hint=hint)
    for key, value in model.state_dict(keep_vars=True).items():
        if nn.parameter.is_lazy(value):
            raise InputError(
                f"{key} has no shape yet", source=name, hint="Run one batch through the network first."
            )
        if not isinstance(value, torch.Tensor):
            problem = f"{key} is a {type(value).__name__}, but runs store only tensors"
            raise InputError(problem, source=name, hint="Keep that state in a buffer.")
    return model


def frozen_norms(model: nn.Module) -> list[str]:
    """The batch norms that the user fixed: in evaluation mode with nothing to train, or deaf to `train`."""
    norms = {name: module for name, module in model.named_modules() if isinstance(module, _NORMS)}
    fixed = {
        name
        for name, norm in norms.items()
        if norm.affine and not norm.training and not any(one.requires_grad for one in norm.parameters())
    }
    model.train()
    return [name for name, norm in norms.items() if name in fixed or not norm.training]


def placed(model: nn.Module, world: World) -> nn.Module:
    """Channels-last is for 2D convolutions, and torch refuses it for a model that also has 3D ones."""
    if any(value.ndim == 5 for value in model.state_dict().values()):
        return model.to(world.device)
    return model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def keep_statistics_fresh(model: nn.Module, steps: int) -> None:
    """Some models average batch norm over hundreds of steps, which in a short run is most of training."""
    for module in model.modules():
        if isinstance(module, _NORMS) and module.momentum:
            module.momentum = max(module.momentum, min(0.1, 50 / steps))


def backbone_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that the model names, or else those of its outermost `backbone`, `encoder` or `base_model`."""
    if callable(listed := getattr(model, "backbone_parameters", None)):
        return set(listed())
    for module in model.modules():
        for name in ("backbone", "encoder", "base_model"):
            if isinstance(part := getattr(module, name, None), nn.Module) and part is not module:
                return set(part.parameters())
    return set()


def model_fact(name: str, model: Any, pretrained: str | None) -> str:
    millions = sum(value.numel() for value in model.parameters()) / 1e6
    backbone = f" on {backbone}" if (backbone := is_built_in(model) and model.options.get("backbone")) else ""
    origin = pretrained or ("scratch" if is_built_in(model) else "its own initial weights")
    return f"{name}{backbone}, {millions:.2f} M parameters, from {origin}"
