"""From a model's name and a dataset to a task that is ready to train, and from a run's file back to one."""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from surefoot._engine.inference import Evaluation, Gallery, make_gallery
from surefoot._engine.loader import Batches, TrainingData
from surefoot._engine.run_folder import load_weights, require_same, restore_weights, weights_in
from surefoot._engine.settings import OPTION, Settings
from surefoot._engine.task import Fit, Task
from surefoot._engine.terminal import Terminal
from surefoot._engine.user_code import Source, blaming, name_of
from surefoot._engine.world import World
from surefoot._files import user_path
from surefoot._stored import Stored, is_stored
from surefoot.data import Dataset
from surefoot.data._classes import class_key
from surefoot.data._registry import checked, read_dataset
from surefoot.data._report import shorten
from surefoot.errors import InputError
from surefoot.models import DatasetStatistics
from surefoot.models._pretrained import misfit_error, misfits
from surefoot.models._spec import ModelSpec, build_model
from surefoot.nn import SyncBatchNorm

_WARNINGS_SHOWN = 5
_OPTIONAL_LAYERS = "auxiliary_heads."
_NORMS = (SyncBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class ModuleSpec(ModelSpec):
    """For a model that was given as an nn.Module. No name can rebuild it, and it is used as it is."""

    @classmethod
    def of(cls, module: nn.Module, task: str) -> "ModuleSpec":
        return cls(type(module).__name__, lambda _: module, task)


@dataclass(frozen=True)
class Request:
    """What the user asked to train.

    Attributes:
        values: Settings and options under their true names, a resumed run's included.
    """

    task_type: type[Task]
    spec: ModelSpec
    data: Path | Dataset
    format: str | None
    values: Mapping[str, object]
    transform: Any = None
    loss: Any = None


@dataclass(frozen=True)
class Training:
    """All that the trainer needs. `description` is stored with the weights."""

    task: Task
    data: TrainingData
    validation: Evaluation | None
    gallery: Callable[[], Gallery]
    description: Mapping[str, Any]
    facts: Mapping[str, str]


def recipe_of(task_type: type[Task], spec: ModelSpec) -> Settings:
    return task_type.settings_type().changed(spec, spec.recipe or {}, f"the recipe of {spec.name}")


def set_up(request: Request, resumed: Stored | None, world: World, terminal: Terminal) -> Training:
    """Check the dataset, and build the model for it. All ranks call this together.

    Args:
        resumed: The checkpoint that will be loaded, which makes pretrained weights needless.
    """
    task_type, spec = request.task_type, request.spec
    settings = recipe_of(task_type, spec).changed(spec, request.values)
    start = world.main_first(lambda: None if resumed is not None else _starting_run(settings, spec, terminal))
    options = task_type.check_options(spec, settings)
    dataset = open_checked(task_type, request.data, request.format, world, terminal, **options)
    _show_warnings(dataset, terminal)

    settings = _with_defaults(request, settings, dataset, start)
    dataset = task_type.choose_classes(settings, dataset)
    if resumed:
        require_same(resumed.path.parent, "classes", resumed.header["classes"], list(dataset.classes))
    originals = (
        request.data.splits.values() if isinstance(request.data, Dataset) and not dataset.format else ()
    )
    source = Source(dataset, settings.train_split, request.transform, originals)
    fit = task_type.fit(spec, settings, source)
    fit = task_type.refit(fit, resumed.header) if resumed else fit
    model = world.main_first(lambda: _new_model(spec, fit, dataset.classes, resumed, start, terminal))
    if world.size > 1:
        model = SyncBatchNorm.convert_sync_batchnorm(model)
    description = {
        "task": task_type.name,
        "model": spec.name,
        "options": {} if isinstance(spec, ModuleSpec) else model.options,
        "classes": dataset.classes,
        **fit.description,
        "user_code": {
            "module": isinstance(spec, ModuleSpec),
            "transform": name_of(request.transform),
            "loss": name_of(request.loss),
        },
    }
    task = task_type(spec, placed(model, world), fit.settings, description, world, terminal)
    data = task.training_data(source)
    task.settings = _completed(task, len(data))
    _keep_statistics_fresh(model, task.settings.total_steps(len(data)))

    validation = None
    if len(dataset.splits.get("val", ())) and not task.why_not_scored(dataset, "val"):
        validation = Evaluation(task, dataset, "val")
    elif task.settings.patience:
        problem = f"patience needs val {task.targets} to score, and there are none"
        raise InputError(problem, source=dataset.root, hint="Add a val split, or leave patience out.")
    else:
        terminal.warn(
            f"there are no val {task.targets} to score: use `surefoot eval --split train` afterwards"
        )
    shown = (validation.samples, "val") if validation else (task.samples(dataset, "train"), "train")
    if request.loss is not None:
        task.use_loss(_placed_loss(request.loss, world))
    if request.loss is not None or request.transform is not None or not is_built_in(model):
        _try_out(task, data, shown[0])
    facts = {
        "Model": model_fact(spec.name, model, task.settings.pretrained),
        "Data": _data_fact(dataset) + "; val is trained on too" * (settings.train_split == "trainval"),
        **task.facts(data),
    }
    return Training(task, data, validation, partial(make_gallery, task, *shown), description, facts)


def open_checked(
    task_type: type[Task],
    data: Path | Dataset,
    format: str | None,
    world: World,
    terminal: Terminal,
    **options: Any,
) -> Any:
    """The dataset as the task's own kind. Raises for its errors."""

    def check() -> Any:
        dataset = data if isinstance(data, Dataset) else read_dataset(data, task_type.name, format)
        with terminal.bar("Checking the dataset") as progress:
            dataset = checked(dataset, progress, **options)
        assert dataset.report
        dataset.report.raise_for_errors()
        return dataset

    return world.main_first(check)


def trained_task(
    task_type: type[Task],
    spec: ModelSpec,
    stored: Stored,
    values: Mapping[str, object],
    world: World,
    terminal: Terminal,
) -> Task:
    """A run's model in evaluation mode, with its own settings but for `values`."""
    header, kind = stored.header, task_type.settings_type
    changeable = [*kind.marked("inference"), *(OPTION + option for option in spec.inference_options)]
    values = kind.named(spec, values)
    for name in (name for name in values if name not in changeable):
        hint = f"Leave it out. A trained run can change: {', '.join(sorted(changeable))}."
        raise InputError(f"{name.removeprefix(OPTION)} can be set only in training", argument=name, hint=hint)
    # The folder that training used may be on another machine.
    trained = replace(kind().changed(spec, header["settings"], stored.path), decoded_cache="auto", model={})
    settings = trained.changed(spec, values)
    unset = [name for name, default in kind.marked("fitted").items() if getattr(settings, name) == default]
    settings = replace(settings, **{name: getattr(trained, name) for name in unset})
    model = stored_model(spec, stored, settings.model)
    restore_weights(model, stored, averaged=True)
    return task_type(spec, placed(model.eval(), world), settings, header, world, terminal)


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


def _data_fact(dataset: Dataset) -> str:
    classes = f"{len(dataset.classes)} class{'es' * (len(dataset.classes) != 1)}"
    counts = ", ".join(f"{len(samples):,} {split}" for split, samples in dataset.splits.items())
    origin = f"{dataset.root.name} ({dataset.format})" if dataset.root else "given in Python"
    return f"{origin}, {classes}; {counts}"


def _show_warnings(dataset: Any, terminal: Terminal) -> None:
    findings = dataset.report.warnings
    for finding in findings[:_WARNINGS_SHOWN]:
        terminal.warn(f"{shorten(finding.file, dataset.report.root)}: {finding.problem}")
    if len(findings) > _WARNINGS_SHOWN:
        terminal.warn(f"and {len(findings) - _WARNINGS_SHOWN} more, which `surefoot check` lists")


def _with_defaults(request: Request, settings: Settings, dataset: Dataset, start: Stored | None) -> Any:
    """The format's defaults outrank the recipe. The user's values, and a fine-tuned run's, outrank those."""
    spec, source = request.spec, f"the defaults of {dataset.format or 'the dataset'}"
    unset = {name for name, usual in settings.marked("fitted").items() if getattr(settings, name) == usual}
    offered = settings.named(spec, dataset.defaults, source)
    offered |= settings.NO_AUGMENTATION if request.transform is not None else {}
    defaults = {name: value for name, value in offered.items() if name in unset or name not in request.values}
    inherited = request.task_type.inherited(settings, start.header, dataset) if start else {}
    # Whatever the recipe says of the network, a fine-tuned run has already been built.
    built = start.header["options"].keys() - settings.NEUTRAL_OPTIONS.keys() if start else ()
    defaults |= {
        OPTION + name: None
        for name in built
        if name in settings.model and OPTION + name not in request.values
    }
    return settings.changed(spec, defaults, source).changed(spec, inherited)


def _completed(task: Task, samples: int) -> Settings:
    settings, has_backbone = task.settings, bool(backbone_parameters(task.model))
    if settings.epochs == "auto":
        epochs, least_samples = task.usual_length()
        settings = replace(settings, epochs=max(epochs, math.ceil(least_samples / samples)))
    if settings.backbone_lr_scale == "auto":
        scale = task.backbone_lr_scales[bool(settings.pretrained)] if has_backbone else 1.0
        return replace(settings, backbone_lr_scale=scale)
    if settings.backbone_lr_scale != 1 and not has_backbone:
        task.terminal.warn(
            f"backbone_lr_scale has no effect, as {task.spec.name} has no backbone: "
            "no submodule called backbone or encoder, and no backbone_parameters() that gives any"
        )
    return settings


def _starting_run(settings: Settings, spec: ModelSpec, terminal: Terminal) -> Stored | None:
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


def _new_model(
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


def placed(model: nn.Module, world: World) -> nn.Module:
    """Channels-last is for 2D convolutions, and torch refuses it for a model that also has 3D ones."""
    if any(value.ndim == 5 for value in model.state_dict().values() if isinstance(value, torch.Tensor)):
        return model.to(world.device)
    return model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _placed_loss(loss: Any, world: World) -> Any:
    if isinstance(loss, type):
        raise InputError(f"is the class {loss.__name__}", source="the loss", hint=f"Give {loss.__name__}().")
    if not isinstance(loss, nn.Module):
        return loss
    if any(value.requires_grad for value in loss.parameters()):
        hint = "Move them into the model, or freeze them with requires_grad_(False)."
        raise InputError("has parameters, which would not be trained", source="the loss", hint=hint)
    return loss.to(world.device)


def _keep_statistics_fresh(model: nn.Module, steps: int) -> None:
    """Some models average batch norm over hundreds of steps, which in a short run is most of training."""
    for module in model.modules():
        if isinstance(module, _NORMS) and module.momentum:
            module.momentum = max(module.momentum, min(0.1, 50 / steps))


def _try_out(task: Task, data: TrainingData, samples: Sequence[Any]) -> None:
    """Run the user's code once each way, so that a mistake in it shows before anything is written."""
    model, settings = task.model, task.settings
    if not any(value.requires_grad for value in model.parameters()):
        raise InputError("has no parameters to train", source=task.spec.name, hint=task.contract)
    batch = {
        name: value.to(task.device) for name, value in Batches(data, settings, task.world).load(0).items()
    }
    buffers = [(value, value.clone()) for value in model.buffers()]
    with blaming(task.spec.name, task.contract):
        with settings.autocast(task.device, training=True):
            if not task.loss(model.train(), batch)["loss"].requires_grad:
                raise InputError("gives a loss with no gradient", source=task.spec.name, hint=task.contract)
        for value, before in buffers:
            value.detach().copy_(before)
        model.eval()
        task.predict(task.preprocess(samples[0]))
