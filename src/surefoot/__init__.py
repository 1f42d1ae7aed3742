"""Fast, exact 2D and 3D perception on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from surefoot._version import __version__
from surefoot.errors import InputError

if TYPE_CHECKING:
    from surefoot import compat, data, metrics, models, nn, ops, structures
    from surefoot._engine.callbacks import Callback, TrainingState
    from surefoot._guard.block import guard
    from surefoot._runtime.checks import deferred_checks
    from surefoot._tasks.api import TrainedModel, load, train
    from surefoot.models import create_model, list_models

__all__ = [
    "Callback",
    "InputError",
    "TrainedModel",
    "TrainingState",
    "__version__",
    "compat",
    "create_model",
    "data",
    "deferred_checks",
    "guard",
    "list_models",
    "load",
    "metrics",
    "models",
    "nn",
    "ops",
    "structures",
    "train",
]

# Loaded on first use, so that `surefoot --help` does not wait for torch.
_SUBMODULES = ("compat", "data", "metrics", "models", "nn", "ops", "structures")
_HOMES = {
    "Callback": "_engine.callbacks",
    "TrainingState": "_engine.callbacks",
    "TrainedModel": "_tasks.api",
    "load": "_tasks.api",
    "train": "_tasks.api",
    "create_model": "models",
    "list_models": "models",
    "deferred_checks": "_runtime.checks",
    "guard": "_guard.block",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
